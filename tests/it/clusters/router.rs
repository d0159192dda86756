//! A router in another process, seen through its listeners, and steady traffic through it.

use baton::internals::{
    fleet::Role,
    sim::engine::{EngineConfig, SimEngine},
};
use serde_json::Value;
use tokio::{process::Command, sync::watch, task::JoinSet};

use crate::harness::{Answer, CHAT, Call, Http, Process, chat_body, eventually, within};

#[derive(Clone, Copy)]
pub struct Remote {
    pub api: Http,
    pub admin: Http,
}

impl Remote {
    pub async fn spawn(serve: &mut Command) -> (Self, Process) {
        let mut process = Process::spawn(serve);
        (
            Self::announced_in(&process.line_with("listening").await),
            process,
        )
    }

    /// Reads the log line that names both listeners.
    pub fn announced_in(line: &str) -> Self {
        let mut urls = line.split("http://").skip(1);
        let mut next = || {
            Http(
                urls.next()
                    .unwrap()
                    .split(' ')
                    .next()
                    .unwrap()
                    .parse()
                    .unwrap(),
            )
        };
        Self {
            api: next(),
            admin: next(),
        }
    }

    pub fn stream(self, prompt: &str) -> Call {
        self.api.post(CHAT, &chat_body(prompt, true))
    }

    /// The item of `/instances`' `list` whose `key` is `name`, or null.
    async fn listed(self, list: &str, key: &str, name: &str) -> Value {
        let listing = self.admin.get("/instances").await.json;
        let found = listing[list]
            .as_array()
            .unwrap()
            .iter()
            .find(|item| item[key] == name);
        found.cloned().unwrap_or_default()
    }

    pub async fn instance(self, id: &str) -> Value {
        self.listed("instances", "id", id).await
    }

    #[track_caller]
    pub fn until_state(self, id: &str, state: &str) -> impl Future<Output = ()> {
        eventually(async move || self.instance(id).await["state"] == state)
    }

    #[track_caller]
    pub fn until_gone(self, id: &str) -> impl Future<Output = ()> {
        eventually(async move || self.instance(id).await.is_null())
    }

    /// Waits until a Pod or a job is no instance, for a reason that starts with `reason`.
    #[track_caller]
    pub fn until_unscheduled(
        self,
        id: &str,
        phase: &str,
        reason: &str,
    ) -> impl Future<Output = ()> {
        eventually(async move || {
            let shown = self.listed("unscheduled", "id", id).await;
            shown["phase"] == phase && shown["reason"].as_str().unwrap_or("").starts_with(reason)
        })
    }

    #[track_caller]
    pub fn until_source_works(self, name: &str) -> impl Future<Output = ()> {
        eventually(async move || self.listed("sources", "name", name).await["ok"] == true)
    }

    #[track_caller]
    pub fn until_source_fails(self, name: &str, cause: &str) -> impl Future<Output = ()> {
        eventually(async move || {
            let source = self.listed("sources", "name", name).await;
            source["error"]
                .as_str()
                .is_some_and(|error| error.contains(cause))
        })
    }
}

/// An engine that refuses a request without a hand-off, so that a wrong role shows.
pub async fn engine(role: Role) -> SimEngine {
    let config = EngineConfig {
        role,
        require_handoff: role != Role::Hybrid,
        ..EngineConfig::default()
    };
    SimEngine::start(config).await.unwrap()
}

#[derive(Default)]
struct Tally {
    served: usize,
    failed: Vec<Answer>,
}

/// Two clients for each router, which send one request after another.
pub struct Traffic {
    tally: watch::Sender<Tally>,
    clients: JoinSet<()>,
}

impl Traffic {
    pub fn through(routers: &[Remote]) -> Self {
        let (tally, mut clients) = (watch::Sender::new(Tally::default()), JoinSet::new());
        for (client, router) in routers.repeat(2).into_iter().enumerate() {
            let tally = tally.clone();
            clients.spawn(async move {
                for turn in 0.. {
                    let answer = router.stream(&format!("client {client} turn {turn}")).await;
                    tally.send_modify(|tally| match answer.is_complete() {
                        true => tally.served += 1,
                        false => tally.failed.push(answer),
                    });
                }
            });
        }
        Self { tally, clients }
    }

    /// Waits for some more requests, and asserts that none has failed since the start.
    pub async fn flows(&mut self) {
        let mut tally = self.tally.subscribe();
        let enough = tally.borrow().served + 20;
        let reached = tally.wait_for(|tally| tally.served >= enough || !tally.failed.is_empty());
        let tally = within(reached).await.unwrap();
        assert!(tally.failed.is_empty(), "{:?}", tally.failed[0]);
        assert!(
            self.clients.try_join_next().is_none(),
            "a client got no answer"
        );
    }
}
