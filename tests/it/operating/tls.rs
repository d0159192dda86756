//! TLS on both listeners and towards engines, with certificates that are replaced while it runs.

use std::sync::Arc;

use baton::internals::{client::crypto_provider, fleet::Role, server::ServerTls};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::net::TcpListener;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::served::{Folder, engine};
use crate::harness::{Http, connect_without_delay, eventually, within};

const SERVE_TLS: &str = "--tls-cert cert.pem --tls-key key.pem";

fn issue(folder: &Folder) -> CertificateDer<'static> {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    folder.write("cert.pem", issued.cert.pem());
    folder.write("key.pem", issued.signing_key.serialize_pem());
    issued.cert.der().clone()
}

fn trusting(certificate: &CertificateDer<'static>) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    Arc::new(roots)
}

fn client_trusting(certificate: &CertificateDer<'static>) -> ClientConfig {
    ClientConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(trusting(certificate))
        .with_no_client_auth()
}

/// A listener's certificate for 127.0.0.1, and a client that trusts it.
pub fn server_and_client() -> (ServerTls, TlsConnector) {
    let folder = Folder::new();
    let certificate = issue(&folder);
    let key = PrivateKeyDer::from_pem_file(folder.path("key.pem")).unwrap();
    let client = Arc::new(client_trusting(&certificate)).into();
    let server = ServerConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key);
    (Arc::new(Arc::new(server.unwrap()).into()), client)
}

/// The protocol agreed with a client that prefers HTTP/2 and trusts only this certificate.
async fn handshake(port: Http, trusted: &CertificateDer<'static>) -> Option<Vec<u8>> {
    let mut config = client_trusting(trusted);
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let socket = connect_without_delay(port.0).await;
    let name = "127.0.0.1".try_into().unwrap();
    let session = within(TlsConnector::from(Arc::new(config)).connect(name, socket)).await;
    session.ok()?.get_ref().1.alpn_protocol().map(Vec::from)
}

#[tokio::test]
async fn both_listeners_take_up_a_renewed_certificate_but_not_a_broken_one() {
    let folder = Folder::new();
    let first = issue(&folder);
    let mut baton = folder.start(SERVE_TLS).await;
    assert_eq!(handshake(baton.api, &first).await.unwrap(), b"h2");

    let other_key = rcgen::KeyPair::generate().unwrap();
    folder.write("key.pem", other_key.serialize_pem());
    baton.logs("cannot use the certificate").await;
    assert!(handshake(baton.api, &first).await.is_some());

    let renewed = issue(&folder);
    baton.logs("reloaded").await;
    for port in [baton.api, baton.admin] {
        assert!(handshake(port, &renewed).await.is_some());
        assert!(handshake(port, &first).await.is_none());
    }
}

#[tokio::test]
async fn an_engine_behind_tls_and_a_key_is_used_once_its_ca_is_trusted() {
    // One router with a certificate and a key stands in for such an engine.
    let hybrid = engine(Role::Hybrid).await;
    let (inner_folder, outer_folder) = (Folder::new(), Folder::new());
    issue(&inner_folder);
    let flags = format!("{SERVE_TLS} --set tls.admin=false --api-key sesame");
    let inner = inner_folder
        .start(&format!("{flags} --hybrid {}", hybrid.url()))
        .await;
    inner.until_ready().await;

    issue(&outer_folder);
    let flags = "--engine-ca cert.pem --engine-key sesame --set health.probe_interval=50ms";
    let outer = outer_folder
        .start(&format!("{flags} --hybrid https://{}", inner.api.0))
        .await;
    let state = async || outer.admin.get("/instances/hybrid-0").await.json["state"].take();
    eventually(async || state().await == "unhealthy").await;

    let right_ca = std::fs::read(inner_folder.path("cert.pem")).unwrap();
    outer_folder.write("cert.pem", right_ca);
    outer.until_ready().await;
    assert_eq!(outer.chat().await.status, 200);
}

#[tokio::test]
async fn an_engine_that_demands_a_client_certificate_is_shown_one() {
    let folder = Folder::new();
    let certificate = issue(&folder);
    let key = PrivateKeyDer::from_pem_file(folder.path("key.pem")).unwrap();
    let clients =
        WebPkiClientVerifier::builder_with_provider(trusting(&certificate), crypto_provider());
    let config = ServerConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_single_cert(vec![certificate.clone()], key);
    let engine = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let tls =
        "engine_ca_file = 'cert.pem'\nengine_cert_file = 'cert.pem'\nengine_key_file = 'key.pem'";
    folder.write("baton.toml", format!("[tls]\n{tls}"));

    let url = format!("https://{}", engine.local_addr().unwrap());
    let _baton = folder
        .start(&format!("--config baton.toml --hybrid {url}"))
        .await;

    let (probe, _) = within(engine.accept()).await.unwrap();
    let session = TlsAcceptor::from(Arc::new(config.unwrap())).accept(probe);
    let session = within(session).await.unwrap();
    assert_eq!(
        session.get_ref().1.peer_certificates().unwrap(),
        [certificate]
    );
}
