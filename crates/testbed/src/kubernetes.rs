//! A real kube-apiserver with its etcd.

use std::net::IpAddr;

use base64::Engine;
use marline_lab::Host;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

use crate::api::{Api, JSON};
use crate::{Daemon, World, within};

pub struct ControlPlane {
    pub api: Api,
    pub host: Host,
    pub url: String,
    pub etcd: Daemon,
    pub server: Daemon,
    /// Its files are in this folder of the world's.
    pub folder: String,
}

/// Users other than `admin`, with their groups. Each has the kubeconfig `FOLDER/NAME`.
const USERS: [(&str, &str, &str); 5] = [
    ("admin", "admin", "system:masters"),
    ("proxy", "system:kube-proxy", "system:authenticated"),
    ("reader", "reader", "readers"),
    ("n1", "system:node:n1", "system:nodes"),
    ("n2", "system:node:n2", "system:nodes"),
];

fn write_credentials(world: &World, folder: &str, address: IpAddr, url: &str) {
    let (authority_key, server_key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
    let mut authority = CertificateParams::default();
    authority
        .distinguished_name
        .push(DnType::CommonName, folder);
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let pem = authority.self_signed(&authority_key).unwrap().pem();
    let names = [
        address.to_string(),
        "10.96.0.1".to_owned(),
        "kubernetes.default.svc".to_owned(),
    ];
    let certificate = CertificateParams::new(names)
        .unwrap()
        .signed_by(&server_key, &Issuer::new(authority, authority_key))
        .unwrap();
    for (name, content) in [
        ("ca.crt", pem.clone()),
        ("server.crt", certificate.pem()),
        ("server.key", server_key.serialize_pem()),
        ("server.pub", server_key.public_key_pem()),
    ] {
        world.write(&format!("{folder}/{name}"), content);
    }
    let (data, mut tokens) = (
        base64::engine::general_purpose::STANDARD.encode(pem),
        String::new(),
    );
    for (name, user, group) in USERS {
        let token = format!("t{:032x}", fastrand::u128(..));
        tokens += &format!("{token},{user},{user},{group}\n");
        let head = "apiVersion: v1\nkind: Config\ncurrent-context: c\ncontexts: [{name: c, \
                    context: {cluster: c, user: c}}]";
        let cluster = format!(
            "clusters:\n- name: c\n  cluster:\n    server: {url}\n    certificate-authority-data: \
             {data}"
        );
        world.write(
            &format!("{folder}/{name}"),
            format!("{head}\n{cluster}\nusers:\n- name: c\n  user:\n    token: {token}\n"),
        );
    }
    world.write(&format!("{folder}/tokens"), tokens);
}

impl ControlPlane {
    /// etcd's data is in memory unless `durable`. Later `flags` count before earlier ones.
    pub fn start(
        world: &World,
        host: &Host,
        address: IpAddr,
        durable: bool,
        flags: &str,
    ) -> ControlPlane {
        let (folder, url) = (
            format!("{}-control", host.name),
            format!("https://{address}:6443"),
        );
        write_credentials(world, &folder, address, &url);
        let data = if durable {
            format!("{folder}/etcd")
        } else {
            format!("/run/{folder}")
        };
        let etcd = world.start(
            &format!("{}-etcd", host.name),
            world.shell(
                host,
                &format!("exec etcd --data-dir {data} --quota-backend-bytes 4000000000"),
            ),
        );
        let line = format!(
            "cd {folder}; exec kube-apiserver --etcd-servers http://127.0.0.1:2379 \
             --advertise-address {address} --tls-cert-file server.crt \
             --tls-private-key-file server.key --token-auth-file tokens \
             --authorization-mode Node,RBAC \
             --service-account-issuer https://kubernetes.default.svc \
             --service-account-key-file server.pub --service-account-signing-key-file server.key \
             --service-cluster-ip-range 10.96.0.0/12 --allow-privileged \
             --kubelet-preferred-address-types InternalIP {flags}"
        );
        let mut server = world.start(
            &format!("{}-apiserver", host.name),
            world.shell(host, &line),
        );
        let api = Api::new(host, &world.path(&folder).join("admin"));
        for path in ["/readyz", "/api/v1/namespaces/default/services/kubernetes"] {
            within(120, Some(200), || {
                assert!(!server.has_ended(), "{}", server.log());
                api.try_send("GET", path, JSON, b"")
                    .ok()
                    .map(|(code, _)| code)
            });
        }
        ControlPlane {
            api,
            host: host.clone(),
            url,
            etcd,
            server,
            folder,
        }
    }

    pub fn kubeconfig(&self, user: &str) -> String {
        self.api
            .kubeconfig
            .with_file_name(user)
            .display()
            .to_string()
    }

    /// A line of shell on the control plane's host, as its administrator.
    pub fn shell(&self, world: &World, line: &str) -> std::process::Command {
        let mut command = world.shell(&self.host, line);
        command.env("KUBECONFIG", &self.api.kubeconfig);
        command
    }

    pub fn start_controllers(&self, world: &World) -> [Daemon; 2] {
        let common = "--kubeconfig admin --leader-elect=false --secure-port 0";
        let manager = "--root-ca-file ca.crt --service-account-private-key-file server.key \
                       --flex-volume-plugin-dir volumes";
        [("kube-controller-manager", manager), ("kube-scheduler", "")].map(|(program, flags)| {
            world.start(
                program,
                world.shell(
                    &self.host,
                    &format!("cd {}; exec {program} {common} {flags}", self.folder),
                ),
            )
        })
    }
}
