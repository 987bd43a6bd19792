"""The job worker, the reconciler and the local stack."""
