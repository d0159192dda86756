//! Replays a trace: against a URL as a load generator, or through the real scheduler in front of a
//! simulated fleet, in virtual time.

mod agenda;
mod autoscale;
mod engine;
mod fleet;
mod formats;
mod html;
mod layout;
mod live;
mod plot;
mod report;
mod routers;
mod scenario;
mod simulation;
mod summary;
mod timeline;
mod trace;
mod waiting;
mod workload;

pub use super::{
    profile::{Profile, Quantization},
    target::LiveTarget,
};
pub use autoscale::{Autoscale, ScalingRule, SizeRange};
pub use formats::{ReadOptions, TimeUnit};
pub use layout::Layout;
pub use report::{Report, Run};
pub use scenario::Scenario;
pub use summary::{Summary, Targets};
pub use trace::Trace;
pub use workload::SyntheticWorkload;
