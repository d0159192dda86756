//! Selects endpoints and allocates workload in one step.
