//! Tells the other replicas what each tenant with a quota is using here.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use super::{
    peers::HEARTBEAT,
    store::{Message, Store},
};
use crate::tenant::Tenants;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(2);

/// Sends each change as it happens, and all the reports at every heartbeat.
pub(super) async fn report_quotas(
    tenants: &Tenants,
    mut store: Store,
) -> anyhow::Result<Infallible> {
    let (mut sent, mut heartbeat) = (HashMap::new(), Instant::now());
    loop {
        if Instant::now() >= heartbeat {
            sent.clear();
            heartbeat = Instant::now() + HEARTBEAT;
        }
        let mut news = tenants.quota_reports();
        news.retain(|name, report| {
            sent.get(name)
                .is_none_or(|last| report.has_news_since(last))
        });
        let mut bytes = 0;
        if !news.is_empty() {
            sent.extend(news.clone());
            bytes = store.send(&[Message::Quotas(news)]).await?;
        }
        // Many busy tenants are reported less often, to stay within ten megabytes a second.
        sleep(Duration::from_micros(bytes as u64 / 10).max(SHORTEST_INTERVAL)).await;
        let _ = timeout_at(heartbeat, tenants.quota_changed()).await;
    }
}
