//! The task that watches one server. Health probes and look-ups run side by side, so that a slow
//! look-up never delays the verdict on a hung engine.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use http::StatusCode;
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep},
};

use super::{
    look_up::{Failure, LookUp, Server},
    survey::Setting,
};
use crate::{fleet::Probe, protocol::Engine};

struct Watch {
    server: Server,
    interval: Duration,
    setting: watch::Receiver<Setting>,
    look_up: Mutex<LookUp>,
    answers: AtomicBool,
}

/// For ever. Any word on `setting`, changed or not, brings the next probe forward.
pub async fn watch_server(server: Server, interval: Duration, setting: watch::Receiver<Setting>) {
    let watch = Watch {
        server,
        interval,
        setting,
        look_up: Mutex::default(),
        answers: AtomicBool::new(false),
    };
    tokio::join!(watch.keep_probing(), watch.keep_looking_up());
}

impl Watch {
    async fn keep_probing(&self) {
        let mut wake = self.setting.clone();
        let mut route = HealthRoute::default();
        let mut has_answered = false;
        let mut is_stale = true;
        // The first wait is cut short at random, which spreads a fleet's probes over the interval.
        let mut wait = self.interval.mul_f64(0.25 + 0.75 * fastrand::f64());
        loop {
            let began = Instant::now();
            let setting = wake.borrow_and_update().clone();
            // A stranger is identified first, since the route to probe depends on the engine.
            if !has_answered {
                route = self.look_up_afresh(&setting).await;
            }
            let answer = route.ask(&self.server).await;
            if answer.is_ok() && is_stale && (has_answered || route.obstacle.is_some()) {
                route = self.look_up_afresh(&setting).await;
            }
            has_answered |= answer.is_ok();
            self.answers.store(answer.is_ok(), Relaxed);
            let probe = match (answer, route.obstacle.clone()) {
                (Err(failure), _) => failure.into(),
                (Ok(()), Some(obstacle)) => Probe::Failed(obstacle),
                (Ok(()), None) => Probe::Passed,
            };
            is_stale = probe != Probe::Passed;
            let id = &self.server.id;
            self.server
                .scheduler
                .update(|registry, now| registry.probed(&id.instance, &id.address, &probe, now));

            tokio::select! {
                () = sleep(wait.saturating_sub(began.elapsed())) => {}
                Ok(()) = wake.changed() => is_stale = true,
            }
            wait = self.interval;
        }
    }

    async fn look_up_afresh(&self, setting: &Setting) -> HealthRoute {
        let mut look_up = self.look_up.lock().await;
        look_up.afresh(&self.server, setting).await;
        HealthRoute {
            has_ready: look_up.engine(setting) == Engine::Sglang,
            obstacle: look_up.obstacle(setting),
        }
    }

    async fn keep_looking_up(&self) {
        sleep(self.interval.mul_f64(0.25 + 0.75 * fastrand::f64())).await;
        loop {
            let mut look_up = self.look_up.lock().await;
            if self.answers.load(Relaxed) {
                let setting = self.setting.borrow().clone();
                look_up.next_round(&self.server, &setting).await;
            } else {
                look_up.expire(&self.server);
            }
            drop(look_up);
            sleep(self.interval).await;
        }
    }
}

/// How to judge a server's health, as of its last full look-up.
#[derive(Default)]
struct HealthRoute {
    /// SGLang's `/health` generates a token and takes a second or more; `/ready` does neither.
    has_ready: bool,
    obstacle: Option<String>,
}

impl HealthRoute {
    async fn ask(&mut self, server: &Server) -> Result<(), Failure> {
        if self.has_ready {
            match server.get("/ready").await {
                // Only a 503 says "not ready". Any other refusal means that it lacks or guards the route.
                Err(Failure::Status(_, status)) if status != StatusCode::SERVICE_UNAVAILABLE => {
                    self.has_ready = false
                }
                answer => return answer.map(drop),
            }
        }
        server.get("/health").await.map(drop)
    }
}
