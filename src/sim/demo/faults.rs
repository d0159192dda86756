//! Breaks the demo's engines, one way after another, and mends them again.

use std::{convert::Infallible, io, time::Duration};

use tokio::time::sleep;

use super::DemoFleet;
use crate::{
    fleet::Role,
    sim::engine::{Fault, Phase, SimEngine},
};

const CALM: Duration = Duration::from_secs(8);
const OUTAGE: Duration = Duration::from_secs(15);
const STALL: Duration = Duration::from_secs(3);
const SPELL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
enum Mishap {
    Errors,
    Crash,
    Stall,
    CutStreams,
    LostHandoffs,
}

/// Only one engine is broken at a time, so the fleet always has a pair.
const MISHAPS: [(Role, Mishap); 5] = [
    (Role::Prefill, Mishap::Errors),
    (Role::Decode, Mishap::Crash),
    (Role::Prefill, Mishap::Stall),
    (Role::Decode, Mishap::CutStreams),
    (Role::Prefill, Mishap::LostHandoffs),
];

impl Mishap {
    async fn befall(self, engine: &SimEngine) -> io::Result<()> {
        let spell = async |phase, fault| {
            engine.inject_always(phase, fault);
            sleep(SPELL).await;
        };
        match self {
            Self::Errors => spell(Phase::Arrival, Fault::Status(500)).await,
            Self::CutStreams => spell(Phase::Tokens(20), Fault::Reset).await,
            Self::LostHandoffs => spell(Phase::Arrival, Fault::DropHandoff).await,
            Self::Crash => {
                engine.kill().await;
                sleep(OUTAGE).await;
                engine.revive()?;
            }
            Self::Stall => {
                let gate = engine.gate(Phase::Arrival);
                sleep(STALL).await;
                gate.open();
            }
        }
        engine.heal();
        Ok(())
    }
}

/// Runs until it is dropped, or a crashed engine cannot get its port back.
pub async fn inject_faults(fleet: &DemoFleet) -> io::Result<Infallible> {
    let mut rng = fastrand::Rng::new();
    loop {
        for (role, mishap) in MISHAPS {
            sleep(CALM).await;
            if let Some(engine) = rng.choice(Vec::from_iter(fleet.in_role(role))) {
                tracing::info!(fault = ?mishap, %role, engine = %engine.address(), "injecting a fault");
                mishap.befall(engine).await?;
            }
        }
    }
}
