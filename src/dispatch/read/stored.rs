//! Which engine holds each stored Responses answer. Only that engine can follow the answer up.

use std::{num::NonZero, pin::pin, sync::Arc, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::Notify, time::timeout};
use twox_hash::XxHash3_128;

use crate::{
    fleet::{EndpointKey, Target},
    schedule::{EndpointName, Scheduler},
    tenant::Tenant,
    wire::Json,
};

/// The oldest are forgotten first.
pub const REMEMBERED_RESPONSES: NonZero<usize> = NonZero::new(100_000).unwrap();
/// The news that is kept for the other replicas while the store is away.
const MOST_UNSENT: usize = 10_000;
/// A follow-up may reach this replica before the news of its response does.
const NEWS_WAIT: Duration = Duration::from_millis(500);

/// Ids are kept as hashes, so that an engine's long id takes no more room.
type IdHash = (u64, u64);

fn hash(id: &str) -> IdHash {
    let hash = XxHash3_128::oneshot(id.as_bytes());
    ((hash >> 64) as u64, hash as u64)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holder {
    endpoint: EndpointName,
    pub serves_alone: bool,
    pub model: Arc<str>,
    tenant_scope: u64,
}

/// What replicas tell each other. They may be of different versions, so its names never change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResponseNews {
    id: IdHash,
    /// Absent if no engine has the whole response.
    holder: Option<Holder>,
}

pub struct StoredResponses {
    holders: Mutex<LruCache<IdHash, Holder>>,
    /// Absent unless there are other replicas.
    unsent: Mutex<Option<Vec<ResponseNews>>>,
    has_unsent: Notify,
    has_heard: Notify,
}

impl Default for StoredResponses {
    fn default() -> Self {
        Self {
            holders: Mutex::new(LruCache::sparse(REMEMBERED_RESPONSES)),
            unsent: Mutex::default(),
            has_unsent: Notify::new(),
            has_heard: Notify::new(),
        }
    }
}

impl StoredResponses {
    pub fn remember(
        &self,
        id: Option<Json<'_>>,
        target: &Target,
        model: &Arc<str>,
        tenant: &Tenant,
    ) {
        if let Some(id) = id.and_then(Json::as_str) {
            let holder = Holder {
                endpoint: EndpointName::of(target),
                serves_alone: target.serves_alone(),
                model: model.clone(),
                tenant_scope: tenant.scope,
            };
            self.announce(&id, Some(holder));
        }
    }

    /// The response was resumed, so its first engine has only a part of it.
    pub fn forget(&self, id: Option<Json<'_>>) {
        if let Some(id) = id.and_then(Json::as_str) {
            self.announce(&id, None);
        }
    }

    fn announce(&self, id: &str, holder: Option<Holder>) {
        let news = ResponseNews {
            id: hash(id),
            holder,
        };
        if let Some(unsent) = self
            .unsent
            .lock()
            .as_mut()
            .filter(|all| all.len() < MOST_UNSENT)
        {
            unsent.push(news.clone());
            self.has_unsent.notify_one();
        }
        self.hear(news);
    }

    pub fn hear(&self, news: ResponseNews) {
        match news.holder {
            Some(holder) => self.holders.lock().put(news.id, holder),
            None => self.holders.lock().pop(&news.id),
        };
        self.has_heard.notify_waiters();
    }

    /// Keeps news for other replicas from now on.
    #[cfg(feature = "redis")]
    pub fn share(&self) {
        self.unsent.lock().get_or_insert_default();
    }

    #[cfg(feature = "redis")]
    pub async fn take_news(&self) -> Vec<ResponseNews> {
        self.has_unsent.notified().await;
        self.unsent
            .lock()
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
    }

    /// An error tells the client why nobody can serve this id. Another tenant's is as good as unknown.
    pub async fn holder(
        &self,
        id: &str,
        tenant: &Tenant,
        scheduler: &Scheduler,
    ) -> Result<(EndpointKey, Holder), &'static str> {
        let id = hash(id);
        let is_own = |holder: &Holder| holder.tenant_scope == tenant.scope;
        let known = async {
            loop {
                let mut heard = pin!(self.has_heard.notified());
                heard.as_mut().enable();
                let holder = self.holders.lock().peek(&id).cloned().filter(is_own);
                if holder.is_some() || self.unsent.lock().is_none() {
                    return holder;
                }
                heard.await;
            }
        };
        let holder = timeout(NEWS_WAIT, known).await.ok().flatten();
        let holder = holder.ok_or("no instance is known to hold that response: it did not pass through this router, was resumed on another engine, or has been forgotten")?;
        if !tenant.terms.may_reach(&holder.model, scheduler) {
            return Err("that response is stored with a model that this tenant may no longer use");
        }
        let endpoint = scheduler.read(|registry| Some(holder.endpoint.find(registry)?.key()));
        let endpoint = endpoint.ok_or("the instance that held that response has left the fleet")?;
        Ok((endpoint, holder))
    }
}
