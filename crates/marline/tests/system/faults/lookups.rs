//! Single DNS queries, none tried twice, and an upstream for them.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use marline_testbed::Host;
use marline_testbed::traffic::udp_socket;

use crate::dns::question;

pub const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 96, 0, 10)), 53);
pub const CLUSTER_NAME: &str = "kubernetes.default.svc.cluster.local";
/// The upstream never answers for a name that has this label.
pub const UNANSWERED: &str = "unanswered";

/// As long as glibc waits.
const PATIENCE: Duration = Duration::from_secs(5);
const TYPE_A: u8 = 1;

/// Says of every other name that it exists and has no records, by sending the query back.
pub fn serve_upstream(host: &Host) {
    let bind = || UdpSocket::bind("0.0.0.0:53").unwrap();
    let socket = host.namespace.run(bind).unwrap();
    std::thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut buffer) {
            let message = &mut buffer[..length];
            if !String::from_utf8_lossy(message).contains(UNANSWERED) {
                message[2..4].copy_from_slice(&[0x81, 0x80]);
                let _ = socket.send_to(message, client);
            }
        }
    });
}

pub fn query(name: &str) -> Vec<u8> {
    question(name, TYPE_A)
}

fn is_noerror(header: &[u8]) -> bool {
    header[3] & 0xf == 0
}

pub fn resolves_over_udp(from: &Host, name: &str) -> bool {
    let (socket, mut answer) = (udp_socket(from, SERVER), [0; 512]);
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.send(&query(name)).is_ok() && socket.recv(&mut answer).is_ok() && is_noerror(&answer)
}

pub fn resolves_over_tcp(from: &Host, name: &str) -> bool {
    let query = query(name);
    let exchange = || -> io::Result<bool> {
        let mut stream = TcpStream::connect_timeout(&SERVER, PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(&[&(query.len() as u16).to_be_bytes()[..], &query].concat())?;
        let mut start = [0; 6];
        stream.read_exact(&mut start)?;
        Ok(is_noerror(&start[2..]))
    };
    from.namespace.run(exchange).unwrap().unwrap_or(false)
}
