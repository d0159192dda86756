//! The headers by which a browser decides what a page may read.

use baton::internals::{
    cli::Config,
    fleet::{Role, State},
};

use crate::harness::{ScriptedEngine, TestFleet};

const ALLOWED: &str = "access-control-allow-origin";

#[tokio::test]
async fn only_the_list_decides_although_the_engine_lets_everyone_in() {
    let cases = [
        ("", None),
        ("'https://other.example'", None),
        ("'HTTPS://Chat.Example:443/'", Some("https://chat.example")),
        ("'https://other.example', '*'", Some("*")),
    ];
    for (listed, expected) in cases {
        let written = Config::from_toml(&format!("cors_origins = [{listed}]")).unwrap();
        let mut engine = ScriptedEngine::start().await;
        let builder = TestFleet::builder().external("h", Role::Hybrid, &engine.url());
        let builder = builder.configure(|config| config.cors_origins = written.cors_origins);
        let fleet = builder.start().await;
        fleet.until_state("h", State::Active).await;

        let pending = fleet
            .chat("hello")
            .header("origin", "https://chat.example")
            .spawn();
        let reply = format!("HTTP/1.1 200 OK\r\n{ALLOWED}: *\r\ncontent-length: 2\r\n\r\n{{}}");
        engine.next().await.write(reply).await;

        let answer = pending.answer().await;
        assert_eq!(answer.status, 200);
        let allowed = answer.headers.get(ALLOWED).map(|it| it.to_str().unwrap());
        assert_eq!(allowed, expected, "{listed}");
    }
}

#[test]
fn what_no_browser_would_send_as_an_origin_is_refused() {
    for origin in [
        "chat.example",
        "localhost:3000",
        "https://a.example/app",
        "https://*.example",
    ] {
        let error = Config::from_toml(&format!("cors_origins = ['{origin}']")).unwrap_err();
        assert!(
            error.to_string().contains("expected an origin"),
            "{origin}: {error}"
        );
    }
}
