//! How the dashboard's files are served.

use super::Demo;

#[tokio::test]
async fn the_page_and_what_it_links_load_without_a_token_and_may_reach_nothing_else() {
    let demo = Demo::start(&["--admin-token", "secret"]).await;

    let page = demo.admin.get("/").await;

    assert!(page.header("content-type").starts_with("text/html"));
    let policy = page.header("content-security-policy");
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
    let linked = Vec::from_iter(
        page.body
            .split('"')
            .filter(|text| text.starts_with("dashboard/")),
    );
    assert!(linked.contains(&"dashboard/main.js"));
    for path in linked {
        assert_eq!(
            demo.admin.get(&format!("/{path}")).await.status,
            200,
            "{path}"
        );
    }
}
