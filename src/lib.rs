//! Baton routes LLM requests through fleets that run prefill and decode on separate GPUs.
//!
//! The product is the `baton` binary, and [`main`] is this library's whole API. The modules are
//! listed from the outside in, and each imports only those below it.

mod cli;

mod server;

mod sim;

mod discovery;

mod dispatch;

mod telemetry;

mod schedule;

mod fleet;

mod protocol;

mod wire;

pub use cli::main;

/// What the project's own tests and benchmarks use. It may change in any release.
#[doc(hidden)]
pub mod internals {
    pub mod cli {
        pub use crate::cli::{Cli, Config, Router};
    }

    pub mod server {
        pub use crate::server::{ConnectionConfig, Listener, Routes, Seats};

        pub mod admin {
            pub use crate::server::admin::{AdminState, routes};
        }
    }

    pub mod sim {
        pub mod engine {
            pub use crate::sim::engine::{
                Counts, EngineConfig, Fault, MODEL, Phase, SeenRequest, SimEngine, Timing,
                expected_texts,
            };
        }

        pub mod replay {
            pub use crate::sim::replay::{
                Layout, LiveTarget, Profile, Quantization, Scenario, Summary, Targets, Trace,
                Workload,
            };
        }
    }

    pub mod discovery {
        pub use crate::discovery::{Registrations, Sources};
    }

    pub mod dispatch {
        #[cfg(feature = "tls")]
        pub use crate::dispatch::crypto_provider;
        pub use crate::dispatch::{Client, ClientOptions};
    }

    pub mod telemetry {
        pub use crate::telemetry::{
            Arrival, Outcome, Record, RequestFilter, RequestOrder, Telemetry, TelemetryConfig,
        };
    }

    pub mod schedule {
        pub use crate::schedule::{
            Admission, Demand, EncodeDemand, Lease, Legs, Pins, Placement, Policy, Prompt,
            QueueConfig, Refusal, Scheduler, SchedulerConfig, Settings, Shape, Split, Ticket,
        };
    }

    pub mod fleet {
        pub use crate::fleet::{
            Address, EngineGauges, HealthConfig, InstanceSpec, Load, Probe, Readiness, Registry,
            Role, Source, State, Verdict,
        };
    }

    pub mod protocol {
        pub use crate::protocol::{Engine, PromptPart, Protocol, Request, Route, Sequence, Usage};
    }

    pub mod wire {
        pub use crate::wire::{Edits, ErrorBody, ErrorShape};
    }
}
