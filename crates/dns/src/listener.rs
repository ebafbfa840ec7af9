//! The server's UDP and TCP sockets.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use marline_model::finding::{Code, Finding, Topic};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UdpSocket};
use tokio::time::sleep;

use crate::resolver::Resolver;
use crate::{tcp, udp};

const BIND_RETRY: Duration = Duration::from_secs(2);
const UDP_BUFFER_BYTES: usize = 4 << 20;
/// For each direction of each connection. Left to itself, the kernel would hold megabytes for a
/// client that asks and never reads.
const TCP_BUFFER_BYTES: usize = 32 << 10;
const BACKLOG: i32 = 1024;

/// No link has the address, since a local route brings its packets here. `IP_TRANSPARENT` allows
/// binding it all the same, and is also how the nftables rules know this server's sockets.
fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv4() {
        socket.set_ip_transparent_v4(true)?;
    } else {
        socket.set_ip_transparent_v6(true)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

fn open_sockets(address: SocketAddr) -> io::Result<(UdpSocket, TcpListener)> {
    let (udp, tcp) = (bind(address, Type::DGRAM)?, bind(address, Type::STREAM)?);
    udp.set_recv_buffer_size(UDP_BUFFER_BYTES)?;
    // Replies that wait for a pod's neighbour entry count against this, and could fill the default.
    udp.set_send_buffer_size(UDP_BUFFER_BYTES)?;
    tcp.set_recv_buffer_size(TCP_BUFFER_BYTES)?;
    tcp.set_send_buffer_size(TCP_BUFFER_BYTES)?;
    tcp.listen(BACKLOG)?;
    Ok((
        UdpSocket::from_std(udp.into())?,
        TcpListener::from_std(tcp.into())?,
    ))
}

/// Serves until its task is aborted. While the port is taken, it reports that and tries again.
pub async fn listen(resolver: Arc<Resolver>, address: SocketAddr) {
    let (udp, tcp) = loop {
        match open_sockets(address) {
            Ok(sockets) => break sockets,
            Err(error) => {
                let finding = Finding::error(
                    Code::PortInUse,
                    format!("cannot answer DNS on {address}: {error}"),
                    "Make the host's DNS server listen on its own addresses only.",
                );
                resolver.telemetry.report(Topic::DnsPort, Some(finding));
                sleep(BIND_RETRY).await;
            }
        }
    };
    resolver.telemetry.report(Topic::DnsPort, None);
    tokio::join!(udp::serve(resolver.clone(), udp), tcp::serve(resolver, tcp));
}
