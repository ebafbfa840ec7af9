//! The way to the API: through proxies, and past nameservers and addresses that are silent.

use std::net::{SocketAddr, UdpSocket};

use marline_lab::cover;
use marline_testbed::cluster::Cluster;
use marline_testbed::process::assert_has;
use marline_testbed::{Host, PRIVATE, Run, World};
use serde_json::json;

use super::middleboxes::{Relay, http_connect, socks5};
use super::{reached_at, write_kubeconfig};

tests! {
    "" => [
        proxies_are_used_as_kubectl_uses_them,
        a_silent_first_nameserver_is_passed_over,
        a_silent_first_address_is_passed_over,
    ],
}

const BY_NAME: &str = "https://api.example.test:6443";

/// Reads the cluster from `host`, with `variables` in the environment.
#[track_caller]
fn assert_reaches(cluster: &Cluster, host: &Host, server: &str, proxy: &str, variables: &str) {
    let mut fields = reached_at(&cluster.api, server);
    fields["proxy-url"] = proxy.into();
    let user = json!({"token": cluster.api.token});
    write_kubeconfig(cluster.world, "config", fields, user);
    let line = format!("KUBECONFIG=config {variables} marline status -o json");
    let status = cluster.world.shell(host, &line).finished().json();
    assert_eq!(status["nodes"][0]["name"], "n1", "{status}");
}

fn proxies_are_used_as_kubectl_uses_them(world: &World) {
    let cluster = Cluster::start(world, 1, "");
    let (laptop, server) = (world.host("pc", 12), SocketAddr::new(PRIVATE.v4(11), 6443));
    let http = Relay::start(&cluster.nodes[0], 3128, server, http_connect);
    let socks = Relay::start(&cluster.nodes[0], 1080, server, socks5);
    let said = |relay: &Relay| std::mem::take(&mut *relay.greetings.lock().unwrap()).concat();
    let web = "HTTPS_PROXY=http://me:p%40ss@10.68.48.11:3128";

    cover("/etc/hosts", "10.68.48.11 api.example.test\n").unwrap();
    for exceptions in ["NO_PROXY='*'", "no_proxy=other,.example.test"] {
        let variables = format!("{web} {exceptions}");
        assert_reaches(&cluster, &laptop, BY_NAME, "", &variables);
        assert_eq!(said(&http), "");
    }

    // Only the proxies know this name.
    let hidden = "https://hidden.test:6443";
    assert_reaches(&cluster, &laptop, hidden, "", web);
    let login = "Basic bWU6cEBzcw==";
    assert_has(&said(&http), &["CONNECT hidden.test:6443", login]);
    let variables = format!("{web} NO_PROXY='*'");
    assert_reaches(
        &cluster,
        &laptop,
        hidden,
        "socks5://10.68.48.11",
        &variables,
    );
    assert_has(&said(&socks), &["hidden.test"]);
    assert_eq!(said(&http), "");

    // A private address is reached even if the proxy does not work.
    let variables = "HTTPS_PROXY=10.68.48.11:9 KUBECONFIG=missing:config";
    assert_reaches(&cluster, &laptop, "10.68.48.11:6443", "", variables);
}

/// Answers every A query with the API's address, and other queries with nothing.
fn serve_names(socket: &UdpSocket) {
    let mut buffer = [0; 512];
    while let Ok((length, client)) = socket.recv_from(&mut buffer) {
        let mut answer = buffer[..length].to_vec();
        answer[2..4].copy_from_slice(&[0x81, 0x80]);
        if answer.ends_with(&[0, 1, 0, 1]) {
            answer[7] = 1;
            answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 10, 68, 48, 11]);
        }
        socket.send_to(&answer, client).unwrap();
    }
}

fn a_silent_first_nameserver_is_passed_over(world: &World) {
    let (cluster, laptop) = (Cluster::start(world, 1, ""), world.host("pc", 12));
    let [_silent, working] = ["127.0.0.2:53", "127.0.0.3:53"].map(|address| {
        let socket = laptop.namespace.run(|| UdpSocket::bind(address));
        socket.unwrap().unwrap()
    });
    std::thread::spawn(move || serve_names(&working));
    let nameservers = "nameserver 127.0.0.2\nnameserver 127.0.0.3\n";
    cover("/etc/resolv.conf", nameservers).unwrap();
    assert_reaches(&cluster, &laptop, BY_NAME, "", "");
}

fn a_silent_first_address_is_passed_over(world: &World) {
    let (cluster, laptop) = (Cluster::start(world, 1, ""), world.host("pc", 12));
    let silence = "nft 'table ip off { chain in { type filter hook input priority 0; drop; }; }'";
    world.shell(&world.host("off", 13), silence).ok();
    // The resolver also prefers the first, which shares more bits with the client's address.
    let hosts = "10.68.48.13 api.example.test\n10.68.48.11 api.example.test\n";
    cover("/etc/hosts", hosts).unwrap();
    assert_reaches(&cluster, &laptop, BY_NAME, "", "RESOLV_MULTI=on");
}
