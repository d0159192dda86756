//! `/stats`: figures over a sliding window, and the findings drawn from them.

mod cache_findings;
pub mod diagnosis;
pub mod findings;
mod history;
mod instance_findings;
pub mod report;
pub mod shortage;
pub mod window;
