//! An upgrade on one host: when a successor starts to accept, and what the old router gives up.

use std::{
    convert::Infallible,
    future::pending,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{
    discovery::{Registrations, SHARE_SOURCE, Sources},
    dispatch::Dispatcher,
    protocol::Protocol,
    scale::Pools,
    schedule::Scheduler,
    server::{
        Briefing, ConnectionConfig, ConnectionLimit, Listener, Offer, Predecessor, Successor, Taken,
    },
};

/// A successor with another configuration may never serve all that the old router did.
const CATCH_UP_WITHIN: Duration = Duration::from_secs(10);
const SUCCESSOR_STARTS_WITHIN: Duration = Duration::from_secs(30);

/// Until a replica has read the store, it knows nothing of what operators have changed: a canary
/// that was rolled back, or an instance that was drained.
pub async fn until_store_is_read(sources: &Sources) {
    let has_tried = || sources.statuses().iter().any(|it| it.name == SHARE_SOURCE);
    let tried = async {
        while !has_tried() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    _ = timeout(CATCH_UP_WITHIN, tried).await;
}

/// Returns when this router should start to accept. What it leaves in `tasks` ends with the old one.
pub async fn take_over(
    mut predecessor: Predecessor,
    taken: Taken,
    dispatcher: Dispatcher,
    tasks: &mut JoinSet<()>,
) {
    info!("taking over from a router that is draining");
    catch_up(dispatcher.scheduler(), &predecessor.briefing).await;
    dispatcher.pass_unknown_callbacks_to(predecessor.briefing.callbacks);
    predecessor.relieve(taken).await;
    tasks.spawn(async move {
        predecessor.until_finished().await;
        dispatcher.pass_unknown_callbacks_to(None);
        info!("the old router has finished");
    });
}

/// Waits for discovery and the first probes, so that a successor refuses nothing that the old
/// router would have served.
async fn catch_up(scheduler: &Scheduler, briefing: &Briefing) {
    let missing = || {
        let runnable = runnable_models(scheduler);
        let wanted = briefing.runnable_models.iter();
        Vec::from_iter(wanted.filter(|model| !runnable.contains(model)))
    };
    let mut changes = scheduler.changes();
    let caught_up = async { while !missing().is_empty() && changes.changed().await.is_ok() {} };
    if timeout(CATCH_UP_WITHIN, caught_up).await.is_err() {
        warn!(models = ?missing(), "taking over without models that the old router serves");
    }
}

fn runnable_models(scheduler: &Scheduler) -> Vec<String> {
    let readiness = scheduler.readiness();
    let runnable = readiness.models.iter().filter(|(_, model)| model.runnable);
    runnable.map(|(name, _)| name.to_string()).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Succession {
    NoSuccessor,
    Starting,
    Done(Taken),
}

/// Serves the router's inference routes on any listener.
pub type ServeInference = Arc<dyn Fn(Listener) -> BoxFuture<'static, ()> + Send + Sync>;

/// What a draining router leaves to its successor.
pub struct Estate {
    /// None where the system cannot pass ports on.
    pub offer: Option<Offer>,
    pub clients: ConnectionLimit,
    pub admin_clients: ConnectionLimit,
    pub serve_inference: ServeInference,
    pub inference: SocketAddr,
    pub dispatcher: Dispatcher,
    /// Whether an election among replicas decides who moves roles.
    pub is_replica: bool,
    pub registrations: Registrations,
    /// None unless a later router can adopt their engines.
    pub pools: Option<Pools>,
}

impl Estate {
    /// Never completes, since a router finishes its work with or without a successor.
    pub async fn hand_over(mut self, progress: watch::Sender<Succession>) -> Infallible {
        let Some(offer) = self.offer.take() else {
            return pending().await;
        };
        let mut tasks = JoinSet::new();
        let (_successor, taken) = self.until_taken(offer, &progress, &mut tasks).await;
        self.clients.leave_to_successor().await;
        if taken == Taken::Both {
            self.admin_clients.leave_to_successor().await;
        }
        progress.send_replace(Succession::Done(taken));
        info!("a successor has taken over");
        // A D's open connection still leads here, and a new connection leads to the successor.
        let successor = self.expects_callbacks().then_some(self.inference);
        self.dispatcher.pass_unknown_callbacks_to(successor);
        // This router sees no more traffic, and would reshape the fleet under its successor.
        if !self.is_replica {
            self.dispatcher.scheduler().lead_role_moves(false);
        }
        if let Some(pools) = &self.pools {
            pools.shut_down().await;
        }
        pending().await
    }

    async fn until_taken(
        &self,
        offer: Offer,
        progress: &watch::Sender<Succession>,
        tasks: &mut JoinSet<()>,
    ) -> (Successor, Taken) {
        let mut callbacks = None;
        loop {
            let mut successor = offer.next_successor().await;
            progress.send_replace(Succession::Starting);
            // The successor reads the file as soon as it has the sockets.
            self.registrations.give_up_state_file().await;
            if callbacks.is_none() && self.expects_callbacks() {
                callbacks = self.listen_for_callbacks(tasks).ok();
            }
            let briefing = Briefing {
                runnable_models: runnable_models(self.dispatcher.scheduler()),
                callbacks,
            };
            info!("a successor is starting");
            let handing_over = successor.hand_over(&offer, &briefing);
            match timeout(SUCCESSOR_STARTS_WITHIN, handing_over).await {
                Ok(Ok(taken)) => return (successor, taken),
                Ok(Err(_)) => warn!("the successor exited before it took over"),
                Err(_) => warn!("the successor did not take over in time"),
            }
            progress.send_replace(Succession::NoSuccessor);
        }
    }

    fn expects_callbacks(&self) -> bool {
        self.dispatcher.scheduler().read(|registry| {
            let mut protocols = registry.endpoints().map(|it| it.target().protocol);
            protocols.any(|protocol| protocol == Some(Protocol::VllmLayerwise))
        })
    }

    /// A D calls back to the port that the successor takes, which passes the call on to here.
    fn listen_for_callbacks(&self, tasks: &mut JoinSet<()>) -> io::Result<SocketAddr> {
        let config = ConnectionConfig::default();
        let listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into(), config, None)?;
        // A closed listener refuses everything but callbacks.
        listener.limit().close();
        let address = listener.address()?;
        tasks.spawn((self.serve_inference)(listener));
        Ok(address)
    }
}
