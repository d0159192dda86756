//! Benchmarks of the work done for every request.

mod schedule;

criterion::criterion_group!(benches, schedule::benches);
criterion::criterion_main!(benches);
