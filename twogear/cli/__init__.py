"""The command line. Modules import what they need late, so that --help stays quick."""
