//! One replica's side of the exchange: it reports, listens, and reconnects.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    drains::{adopt_drain, report_drains},
    overrides_sync::OverridesSync,
    peers::{HEARTBEAT, Peers},
    quotas::report_quotas,
    roles::{Election, report_roles},
    store::{Message, Store, StreamPosition},
    traffic::report_traffic,
    url::ShareUrl,
};
use crate::{
    discovery::{
        back_off::BackOff,
        registrations::Registrations,
        sources::{SHARE_SOURCE, Sources},
    },
    dispatch::StoredResponses,
    fleet::State,
    schedule::Scheduler,
    tenant::Tenants,
};

/// How often the scheduler is asked for news, while there is some and while there is none.
const BUSY_INTERVAL: Duration = Duration::from_millis(2);
const IDLE_INTERVAL: Duration = Duration::from_millis(20);
/// The overrides are compared this often even without a notice, which refills an emptied store.
const OVERRIDES_INTERVAL: Duration = Duration::from_secs(2);
/// The longest that shared prefixes wait for this replica's first probes.
const WARM_UP: Duration = Duration::from_secs(10);

/// Shares this replica's state with the others, for ever.
///
/// It is no `async fn`, so that it notes the overrides before the admin API can change them.
pub fn share_state(
    url: ShareUrl,
    scheduler: Scheduler,
    registrations: Registrations,
    tenants: Tenants,
    responses: Arc<StoredResponses>,
    sources: Sources,
) -> impl Future<Output = ()> {
    let id = format!("{:016x}", rand::random::<u64>());
    let overrides = OverridesSync::new(registrations.clone(), id.clone());
    scheduler.keep_journal(true);
    responses.share();
    scheduler.lead_role_moves(false);
    let replica = Replica {
        id,
        url,
        scheduler,
        registrations,
        tenants,
        responses,
        sources,
        started: Instant::now(),
        overrides_changed: Notify::new(),
    };
    replica.run(overrides)
}

struct Replica {
    id: String,
    url: ShareUrl,
    scheduler: Scheduler,
    registrations: Registrations,
    tenants: Tenants,
    responses: Arc<StoredResponses>,
    sources: Sources,
    started: Instant,
    overrides_changed: Notify,
}

impl Replica {
    async fn run(self, mut overrides: OverridesSync) {
        let mut back_off = BackOff::new(Duration::from_millis(100), Duration::from_secs(3));
        let mut position = StreamPosition {
            reports: StreamPosition::START.into(),
            responses: StreamPosition::START.into(),
            prefixes: None,
        };
        loop {
            let began = Instant::now();
            let Err(error) = self.stay_connected(&mut overrides, &mut position).await;
            self.scheduler.set_peer_loads(&[]);
            // Replicas that cannot hear each other would move different engines.
            self.scheduler.lead_role_moves(false);
            self.tenants.forget_replicas();
            self.sources.failed(
                SHARE_SOURCE,
                format_args!("serving without the other replicas: {}: {error}", self.url),
            );
            if began.elapsed() > OVERRIDES_INTERVAL {
                back_off.reset();
            }
            let (mut changes, retry_at) = (
                self.registrations.changes(),
                Instant::now() + back_off.next_wait(),
            );
            overrides.note_changes();
            while let Ok(Ok(())) = tokio::time::timeout_at(retry_at, changes.changed()).await {
                overrides.note_changes();
            }
        }
    }

    async fn stay_connected(
        &self,
        overrides: &mut OverridesSync,
        position: &mut StreamPosition,
    ) -> anyhow::Result<Infallible> {
        let connect = || Store::connect(&self.url, &self.id);
        let (writer, reader) = tokio::try_join!(connect(), connect())?;
        // An amendment of the overrides is never cut short: the traffic's error waits for its end.
        let broken = Notify::new();
        let traffic = async {
            let Err(error) = tokio::try_join!(
                self.report(writer.clone()),
                report_quotas(&self.tenants, writer.clone()),
                report_roles(&self.scheduler, writer.clone()),
                report_drains(&self.registrations, writer.clone()),
                report_traffic(&self.scheduler, writer.clone()),
                self.report_responses(writer.clone()),
                self.listen(reader, position)
            );
            broken.notify_one();
            Ok(error)
        };
        let (error, ()) = tokio::try_join!(
            traffic,
            self.sync_overrides(writer.clone(), overrides, &broken)
        )?;
        Err(error)
    }

    async fn report(&self, mut store: Store) -> anyhow::Result<Infallible> {
        let mut reported = None;
        let (mut reported_at, mut busy_at) = (Instant::now(), Instant::now());
        loop {
            let journal = self.scheduler.drain_journal();
            let mut messages = Vec::from_iter(journal.into_iter().map(Message::Prefix));
            let load = self.scheduler.load_snapshot();
            let has_changed = reported.as_ref() != Some(&load);
            if has_changed {
                busy_at = Instant::now();
            }
            if has_changed || reported_at.elapsed() >= HEARTBEAT {
                messages.push(Message::Load(load.clone()));
                (reported, reported_at) = (Some(load), Instant::now());
            }
            let bytes = if messages.is_empty() {
                0
            } else {
                store.send(&messages).await?
            };
            let interval = if busy_at.elapsed() < HEARTBEAT {
                BUSY_INTERVAL
            } else {
                IDLE_INTERVAL
            };
            // A large fleet reports less often, to stay within a megabyte a second.
            sleep(Duration::from_micros(bytes as u64).clamp(interval, HEARTBEAT)).await;
        }
    }

    async fn report_responses(&self, mut store: Store) -> anyhow::Result<Infallible> {
        loop {
            let news = self.responses.take_news().await.into_iter();
            let messages = Vec::from_iter(news.map(Message::Response));
            if !messages.is_empty() {
                store.send(&messages).await?;
            }
        }
    }

    async fn listen(
        &self,
        mut store: Store,
        position: &mut StreamPosition,
    ) -> anyhow::Result<Infallible> {
        position.reports = store.recent_reports().await?;
        let mut peers = Peers::default();
        let mut election = Election::new(&self.id, Instant::now().into_std());
        loop {
            if position.prefixes.is_none() && self.knows_the_fleet() {
                position.prefixes = Some(StreamPosition::START.into());
            }
            let messages = store.receive(position).await?;
            let (now, mut prefixes) = (Instant::now().into_std(), Vec::new());
            for (sender, message) in messages {
                match message {
                    Message::Load(load) => peers.heard(sender, load, now),
                    Message::Quotas(reports) => self.tenants.hear(&sender, reports),
                    Message::Roles(assignments) => {
                        election.heard(&sender, now);
                        self.scheduler.adopt_assignments(assignments);
                    }
                    Message::Drain(id, within) => adopt_drain(&self.scheduler, &id, within),
                    Message::Response(news) => self.responses.hear(news),
                    Message::Traffic(report) => self.scheduler.add_peer_traffic(report),
                    Message::Prefix(prefix) => prefixes.push(prefix),
                    Message::OverridesChanged => self.overrides_changed.notify_one(),
                }
            }
            if !prefixes.is_empty() {
                self.scheduler.apply_placements(&prefixes);
            }
            if let Some(leads) = election.changed_lead(now) {
                self.scheduler.lead_role_moves(leads);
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
    async fn sync_overrides(
        &self,
        mut store: Store,
        overrides: &mut OverridesSync,
        broken: &Notify,
    ) -> anyhow::Result<()> {
        let mut changes = self.registrations.changes();
        loop {
            overrides.exchange(&mut store).await?;
            match overrides.adopt().await {
                Ok(()) => self.sources.succeeded(SHARE_SOURCE),
                Err(error) => self.sources.failed(SHARE_SOURCE, format_args!("{error:#}")),
            }
            tokio::select! {
                biased;
                () = broken.notified() => return Ok(()),
                Ok(()) = changes.changed() => {}
                _ = timeout(OVERRIDES_INTERVAL, self.overrides_changed.notified()) => {}
            }
        }
    }
}
