//! Holds `/openapi.json` to the routes that exist and to what they answer.

use std::collections::BTreeSet;

use baton::internals::{
    discovery::{Registrations, Sources},
    server::admin::{AdminState, routes},
    sim::engine::{Fault, Phase},
};
use http::Method;
use serde_json::{Map, Value, json};

use super::records::record;
use crate::harness::{TestFleet, eventually};

struct Description(Value);

impl Description {
    async fn of(fleet: &TestFleet) -> Self {
        Self(fleet.admin.get("/openapi.json").await.json)
    }

    fn paths(&self) -> &Map<String, Value> {
        self.0["paths"].as_object().unwrap()
    }

    fn resolve<'a>(&'a self, item: &'a Value) -> &'a Value {
        item["$ref"]
            .as_str()
            .map_or(item, |to| self.0.pointer(&to[1..]).expect(to))
    }

    /// The part of JSON Schema that the description uses, made strict: no field may go undescribed.
    fn check(&self, schema: &Value, value: &Value) -> Result<(), String> {
        let schema = self.resolve(schema);
        let list = |key| schema[key].as_array().into_iter().flatten();
        let mut options = list("anyOf")
            .chain(list("oneOf"))
            .map(|option| self.check(option, value));
        if let Some(first) = options.next() {
            return options.fold(first, Result::or);
        }
        let kinds: &[&str] = match value {
            Value::Null => &["null"],
            Value::Bool(_) => &["boolean"],
            Value::Number(number) if number.is_f64() => &["number"],
            Value::Number(_) => &["integer", "number"],
            Value::String(_) => &["string"],
            Value::Array(_) => &["array"],
            Value::Object(_) => &["object"],
        };
        let mut allowed = list("type")
            .chain([&schema["type"]])
            .filter_map(Value::as_str);
        let fits = allowed.any(|kind| kinds.contains(&kind))
            || list("enum").any(|option| option == value)
            || (value.is_object() && schema["allOf"].is_array());
        if !fits {
            return Err(format!("{value} is not {schema}"));
        }
        for item in value.as_array().into_iter().flatten() {
            self.check(&schema["items"], item)?;
        }
        for (key, field) in value.as_object().into_iter().flatten() {
            let mut parts = list("allOf").map(|part| self.resolve(part)).chain([schema]);
            let described = parts.find_map(|part| {
                part["properties"]
                    .get(key)
                    .or(part.get("additionalProperties"))
            });
            let described = described.ok_or(format!("{key} is not described"))?;
            self.check(described, field)
                .map_err(|error| format!("{key}: {error}"))?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn the_described_paths_and_methods_are_the_real_ones() {
    let fleet = TestFleet::builder().start().await;
    let description = Description::of(&fleet).await;
    let scheduler = fleet.router.scheduler.clone();
    let router = routes(AdminState {
        dispatcher: fleet.router.dispatcher.clone(),
        telemetry: fleet.router.telemetry.clone(),
        registrations: Registrations::open(scheduler.clone(), None).unwrap(),
        sources: Sources::default(),
        pools: fleet.router.pools.clone(),
        saves_changes: false,
        draining: Default::default(),
        scheduler,
    });

    // axum lists a router's paths only when it is printed.
    let printed = format!("{router:?}");
    let is_route = |text: &&str| {
        text.starts_with('/') && !text.starts_with("/dashboard/") && !text.contains("fallback")
    };
    let printed = printed.replace("{*", "{");
    let real: BTreeSet<&str> = printed.split('"').filter(is_route).collect();
    assert_eq!(
        real,
        description.paths().keys().map(String::as_str).collect()
    );

    for (path, operations) in description.paths() {
        let refusal = fleet
            .admin
            .call(Method::TRACE, &path.replace(['{', '}'], ""))
            .await;
        let allowed = refusal.header("allow").to_ascii_lowercase();
        let allowed: BTreeSet<&str> = allowed
            .split(',')
            .filter(|&method| method != "head")
            .collect();
        let described = operations.as_object().unwrap().keys().map(String::as_str);
        assert_eq!(allowed, described.collect(), "{path}");
    }
    assert_eq!(description.0["info"]["version"], env!("CARGO_PKG_VERSION"));
}

#[tokio::test]
async fn every_operation_answers_as_it_is_described() {
    let fleet = TestFleet::builder().pair().pool("x").start().await;
    let pool = async || fleet.admin.get("/pools/x").await.json;
    eventually(async || pool().await["active"] == 1).await;
    let launched = pool().await["engines"][0]["id"].take();
    fleet.prefill().inject(Phase::Arrival, Fault::Status(500));
    fleet.prefill().inject(Phase::Arrival, Fault::DropHandoff);
    fleet.chat("hello").header("x-baton-request-id", "x").await;
    record(&fleet, "x", "succeeded").await;
    eventually(async || fleet.admin.get("/stats").await.json["history"][0].is_object()).await;
    let description = Description::of(&fleet).await;
    let instance = json!({"role": "hybrid", "url": fleet.decode().url()});

    for (path, operations) in description.paths() {
        for (method, operation) in operations.as_object().unwrap() {
            fleet.admin.put("/instances/x", &instance).await;
            let body = match operation["operationId"].as_str().unwrap() {
                "putInstance" => instance.clone(),
                "putAlias" => json!({"models": {"sim": 1}}),
                "changePool" => json!({"max": 2}),
                "changeSettings" => json!({"batch_cap": 4}),
                "refreshInstances" => json!({"event": "add", "instances": []}),
                _ => Value::Null,
            };
            if let Some(schema) = operation.pointer("/requestBody/content/application~1json/schema")
            {
                assert_eq!(description.check(schema, &body), Ok(()), "{method} {path}");
            }
            let id = match path.ends_with("/logs") {
                true => launched.as_str().unwrap(),
                false => "x",
            };
            let call = fleet.admin.call(
                method.to_uppercase().parse().unwrap(),
                &path.replace("{id}", id).replace("{name}", "x"),
            );
            let answer = call.body(body.to_string()).await;

            let content_type = answer.header("content-type").split(';').next().unwrap();
            let content =
                &operation["responses"][answer.status.to_string()]["content"][content_type];
            assert!(content.is_object(), "{method} {path}: {answer:?}");
            if let Some(schema) = content.get("schema") {
                assert_eq!(
                    description.check(schema, &answer.json),
                    Ok(()),
                    "{method} {path}"
                );
            }
        }
    }
    let refusal = fleet.admin.get("/requests/none").await.json;
    assert_eq!(
        description.check(&description.0["components"]["schemas"]["Error"], &refusal),
        Ok(())
    );
}
