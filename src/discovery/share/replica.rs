//! One replica's side of the exchange: it reports, listens, and reconnects.

use std::{convert::Infallible, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    ShareUrl,
    overlay_sync::OverlaySync,
    peers::{HEARTBEAT, Peers},
    store::{Message, Position, Store},
};
use crate::{
    discovery::{BackOff, Registrations, Sources},
    fleet::State,
    schedule::Scheduler,
};

const SOURCE: &str = "share";
/// How often the scheduler is asked for news, while there is some and while there is none.
const BUSY_PACE: Duration = Duration::from_millis(2);
const IDLE_PACE: Duration = Duration::from_millis(20);
/// The overlay is compared this often even without a notice, which refills an emptied store.
const OVERLAY_PACE: Duration = Duration::from_secs(2);
/// The longest that shared prefixes wait for this replica's first probes.
const WARM_UP: Duration = Duration::from_secs(10);

/// Shares this replica's state with the others, for ever.
///
/// It is no `async fn`, so that it notes the overlay before the admin API can change it.
pub fn share_state(
    url: ShareUrl,
    scheduler: Scheduler,
    registrations: Registrations,
    sources: Sources,
) -> impl Future<Output = ()> {
    let id = format!(
        "{:016x}",
        getrandom::u64().unwrap_or_else(|_| fastrand::u64(..))
    );
    let overlay = OverlaySync::new(registrations.clone(), id.clone());
    scheduler.keep_journal(true);
    let replica = Replica {
        id,
        url,
        scheduler,
        registrations,
        sources,
        started: Instant::now(),
        overlay_changed: Notify::new(),
    };
    replica.run(overlay)
}

struct Replica {
    id: String,
    url: ShareUrl,
    scheduler: Scheduler,
    registrations: Registrations,
    sources: Sources,
    started: Instant,
    overlay_changed: Notify,
}

impl Replica {
    async fn run(self, mut overlay: OverlaySync) {
        let mut back_off = BackOff::new(Duration::from_millis(100), Duration::from_secs(3));
        let mut position = Position {
            reports: Position::START.into(),
            prefixes: None,
        };
        loop {
            let began = Instant::now();
            let Err(error) = self.stay_connected(&mut overlay, &mut position).await;
            self.scheduler.set_peer_loads(&[]);
            self.sources.failed(
                SOURCE,
                format_args!("serving without the other replicas: {}: {error}", self.url),
            );
            if began.elapsed() > OVERLAY_PACE {
                back_off.reset();
            }
            let (mut changes, retry_at) = (
                self.registrations.changes(),
                Instant::now() + back_off.next_wait(),
            );
            overlay.note_changes();
            while let Ok(Ok(())) = tokio::time::timeout_at(retry_at, changes.changed()).await {
                overlay.note_changes();
            }
        }
    }

    async fn stay_connected(
        &self,
        overlay: &mut OverlaySync,
        position: &mut Position,
    ) -> anyhow::Result<Infallible> {
        let connect = || Store::connect(&self.url, &self.id);
        let (writer, reader) = tokio::try_join!(connect(), connect())?;
        // An amendment of the overlay is never cut short: the traffic's error waits for its end.
        let broken = Notify::new();
        let traffic = async {
            let Err(error) =
                tokio::try_join!(self.report(writer.clone()), self.listen(reader, position));
            broken.notify_one();
            Ok(error)
        };
        let (error, ()) =
            tokio::try_join!(traffic, self.sync_overlay(writer.clone(), overlay, &broken))?;
        Err(error)
    }

    async fn report(&self, mut store: Store) -> anyhow::Result<Infallible> {
        let mut reported = None;
        let (mut reported_at, mut busy_at) = (Instant::now(), Instant::now());
        loop {
            let mut messages = Vec::from_iter(
                self.scheduler
                    .drain_journal()
                    .into_iter()
                    .map(Message::Prefix),
            );
            let load = self.scheduler.load_snapshot();
            let is_news = reported.as_ref() != Some(&load);
            if is_news {
                busy_at = Instant::now();
            }
            if is_news || reported_at.elapsed() >= HEARTBEAT {
                messages.push(Message::Load(load.clone()));
                (reported, reported_at) = (Some(load), Instant::now());
            }
            let bytes = if messages.is_empty() {
                0
            } else {
                store.send(&messages).await?
            };
            let pace = if busy_at.elapsed() < HEARTBEAT {
                BUSY_PACE
            } else {
                IDLE_PACE
            };
            // A large fleet reports less often, to stay within a megabyte a second.
            sleep(Duration::from_micros(bytes as u64).clamp(pace, HEARTBEAT)).await;
        }
    }

    async fn listen(
        &self,
        mut store: Store,
        position: &mut Position,
    ) -> anyhow::Result<Infallible> {
        position.reports = store.recent_reports().await?;
        let mut peers = Peers::default();
        loop {
            if position.prefixes.is_none() && self.knows_the_fleet() {
                position.prefixes = Some(Position::START.into());
            }
            let messages = store.receive(position).await?;
            let (now, mut prefixes) = (Instant::now().into_std(), Vec::new());
            for (sender, message) in messages {
                match message {
                    Message::Load(load) => peers.heard(sender, load, now),
                    Message::Prefix(prefix) => prefixes.push(prefix),
                    Message::OverlayChanged => self.overlay_changed.notify_one(),
                }
            }
            if !prefixes.is_empty() {
                self.scheduler.apply_placements(&prefixes);
            }
            if let Some(loads) = peers.changed_loads(now) {
                self.scheduler.set_peer_loads(&loads);
            }
        }
    }

    /// A prefix for an endpoint that is not known yet would be dropped.
    fn knows_the_fleet(&self) -> bool {
        self.scheduler.read(|registry| {
            let any = |state| {
                registry
                    .endpoints()
                    .any(|endpoint| endpoint.state() == state)
            };
            any(State::Active) && (!any(State::Pending) || self.started.elapsed() > WARM_UP)
        })
    }

    /// Returns when the store fails, or once told that the connection is `broken`.
    async fn sync_overlay(
        &self,
        mut store: Store,
        overlay: &mut OverlaySync,
        broken: &Notify,
    ) -> anyhow::Result<()> {
        let mut changes = self.registrations.changes();
        loop {
            overlay.exchange(&mut store).await?;
            match overlay.adopt().await {
                Ok(()) => self.sources.succeeded(SOURCE),
                Err(error) => self.sources.failed(SOURCE, format_args!("{error:#}")),
            }
            tokio::select! {
                biased;
                () = broken.notified() => return Ok(()),
                Ok(()) = changes.changed() => {}
                _ = timeout(OVERLAY_PACE, self.overlay_changed.notified()) => {}
            }
        }
    }
}
