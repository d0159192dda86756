//! Where instances come from, and what is learned about them. All of it feeds the registry, off
//! the request path.

mod back_off;
mod dns;
mod form;
mod ledger;
mod motor;
mod probe;
mod registrations;
mod sources;
mod state_file;

pub use back_off::BackOff;
pub use dns::{DnsConfig, watch_dns};
pub use form::{FormError, InstanceForm};
pub use ledger::{Ledger, Registration};
pub use motor::{MotorError, MotorEvent};
pub use probe::{EngineMetrics, probe_fleet};
pub use registrations::{RegistrationError, Registrations};
pub use sources::{Sighting, SourceStatus, Sources};
pub use state_file::StateFileError;
