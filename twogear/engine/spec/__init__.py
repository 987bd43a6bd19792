"""An agent as types: tools, playbooks, policy and budget."""
