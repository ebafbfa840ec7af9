//! One query to one server.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use marline_model::dns::DnsAnswer;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::wire::{PORT, edns, read_framed, write_framed};

/// Twice as long as marline's server waits for its upstreams, so that its SERVFAIL arrives.
const ASK_TIMEOUT: Duration = Duration::from_millis(3600);
const MAX_DATAGRAM_BYTES: usize = 4096;

/// Asks one server for a name's IPv4 addresses, or if it has none, its IPv6 ones.
pub async fn ask(server: IpAddr, name: &str) -> DnsAnswer {
    match ask_for(server, name, RecordType::A).await {
        DnsAnswer::Found(addresses) if addresses.is_empty() => {
            ask_for(server, name, RecordType::AAAA).await
        }
        answer => answer,
    }
}

async fn ask_for(server: IpAddr, name: &str, record_type: RecordType) -> DnsAnswer {
    let Ok(name) = Name::from_ascii(format!("{name}.")) else {
        return DnsAnswer::Missing;
    };
    let question = Query::query(name, record_type);
    let asked = exchange(SocketAddr::new(server, PORT), &question, false);
    let Ok(Ok(answer)) = timeout(ASK_TIMEOUT, asked).await else {
        return DnsAnswer::Failure;
    };
    let addresses = answer
        .answers
        .iter()
        .filter_map(|record| record.data.ip_addr());
    match answer.metadata.response_code {
        ResponseCode::NoError => DnsAnswer::Found(addresses.collect()),
        ResponseCode::NXDomain => DnsAnswer::Missing,
        _ => DnsAnswer::Failure,
    }
}

/// It comes from the kernel, since whoever can predict the ID can forge the answer.
fn random_id() -> io::Result<u16> {
    let mut bytes = [0; 2];
    getrandom(&mut bytes[..], GetRandomFlags::empty())?;
    Ok(u16::from_ne_bytes(bytes))
}

/// Asks over UDP, and again over TCP if the answer is truncated. Against forged answers, each query
/// has its own socket, and so a random port, and `connect` shuts out other senders.
pub async fn exchange(
    server: SocketAddr,
    question: &Query,
    dnssec_ok: bool,
) -> io::Result<Message> {
    let mut query = Message::query();
    query.metadata.id = random_id()?;
    query.metadata.recursion_desired = true;
    query.add_query(question.clone()).set_edns(edns(dnssec_ok));
    let bytes = query.to_vec().map_err(io::Error::other)?;
    let parse = |bytes: &[u8]| {
        Message::from_vec(bytes).ok().filter(|answer| {
            answer.metadata.id == query.metadata.id
                && answer.metadata.message_type == MessageType::Response
                && answer.queries == query.queries
        })
    };

    let any: IpAddr = if server.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&bytes).await?;
    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    loop {
        let length = socket.recv(&mut buffer).await?;
        match parse(&buffer[..length]) {
            Some(answer) if answer.metadata.truncation => break,
            Some(answer) => return Ok(answer),
            None => {}
        }
    }
    let mut stream = TcpStream::connect(server).await?;
    write_framed(&mut stream, &bytes).await?;
    parse(&read_framed(&mut stream, u16::MAX.into()).await?)
        .ok_or_else(|| io::ErrorKind::InvalidData.into())
}
