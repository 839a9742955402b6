//! What both ends of a keepalive connection use.

use std::io;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

pub type Greeting = [u8; 12];

pub fn greeting(identity: u64) -> Greeting {
    let mut greeting = *b"Weft\0\0\0\0\0\0\0\0";
    greeting[4..].copy_from_slice(&identity.to_le_bytes());
    greeting
}

pub fn socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}
