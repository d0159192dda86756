//! Instances found through the system's resolver.

use baton::internals::fleet::{Role, State};
use serde_json::json;

use super::hybrid;
use crate::harness::*;

#[tokio::test]
async fn the_address_behind_a_name_becomes_an_instance_that_only_dns_removes() {
    let engine = hybrid().await;
    let form = json!({"id": "pool", "role": Role::Hybrid, "url": format!("localhost:{}", engine.address().port())});
    let source = serde_json::from_value(form).unwrap();
    let fleet = TestFleet::builder()
        .configure(|config| config.dns.push(source))
        .start()
        .await;

    fleet.until_state("pool@127.0.0.1", State::Active).await;

    assert_eq!(
        fleet.chat("hello").await.header("x-baton-hybrid"),
        "pool@127.0.0.1"
    );
    assert_eq!(
        fleet.admin.get("/instances").await.json["sources"][0]["ok"],
        true
    );
    assert_eq!(
        fleet.admin.delete("/instances/pool@127.0.0.1").await.status,
        409
    );
}
