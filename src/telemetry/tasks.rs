//! Telemetry's background work, as futures for the router to run and supervise.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};

use super::{blocking::run_blocking, state::TelemetryState};

const TICK: Duration = Duration::from_secs(1);
/// A large fleet's changes come in bursts, and each look at it visits every instance.
const REST_AFTER_CHANGE: Duration = Duration::from_millis(20);

pub fn all(state: &Arc<TelemetryState>) -> Vec<BoxFuture<'static, ()>> {
    let mut tasks = vec![follow_fleet(state.clone()).boxed()];
    if state.window.is_some() {
        tasks.push(slide_window(state.clone()).boxed());
    }
    tasks.extend(state.access_log.clone().map(|log| log.run().boxed()));
    tasks.push(state.trace_file.clone().run().boxed());
    tasks.extend(state.traces.clone().map(|traces| traces.run().boxed()));
    tasks
}

async fn follow_fleet(state: Arc<TelemetryState>) {
    let mut changes = state.scheduler.changes();
    changes.mark_changed();
    while changes.changed().await.is_ok() {
        state.note_instance_states();
        sleep(REST_AFTER_CHANGE).await;
    }
}

async fn slide_window(state: Arc<TelemetryState>) {
    let mut ticks = interval_at(Instant::now() + TICK, TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        // The work grows with the fleet, and a reader may be holding the window.
        let state = state.clone();
        run_blocking(move || tick(&state)).await;
    }
}

fn tick(state: &TelemetryState) {
    if let Some(window) = &state.window {
        let mut window = window.lock();
        let (fleet, active) = (state.sync_with_fleet(), state.requests.live_count());
        window.tick(&state.models, &state.instances, &fleet, active);
    }
}
