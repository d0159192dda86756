//! Benchmarks of the work done for every request.

fn main() {}
