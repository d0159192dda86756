//! Kubernetes, Slurm and replicas.
