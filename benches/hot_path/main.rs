//! Benchmarks of the work done for every request.

mod scan;
mod schedule;

criterion::criterion_group!(benches, scan::benches, schedule::benches);
criterion::criterion_main!(benches);
