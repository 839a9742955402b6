//! How ranks exchange data, be they threads or processes: through rank 0, over Unix sockets.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

use zerocopy::IntoBytes;

pub struct Meeting {
    pub rank: usize,
    pub ranks: usize,
    /// On rank 0, to each other rank in order. On the others, to rank 0.
    links: Vec<UnixStream>,
}

impl Meeting {
    pub fn join(name: &[u8], rank: usize, ranks: usize) -> io::Result<Self> {
        let (address, mut links) = (SocketAddr::from_abstract_name(name)?, Vec::new());
        if rank == 0 {
            let listener = UnixListener::bind_addr(&address)?;
            for link in listener.incoming().take(ranks - 1) {
                let link = link?;
                links.push((receive(&link)?, link));
            }
            links.sort_by(|a, b| a.0.cmp(&b.0));
        }
        while rank > 0 && links.is_empty() {
            match UnixStream::connect_addr(&address) {
                Ok(link) => send(&link, &[rank as u32]).map(|()| links.push((Vec::new(), link)))?,
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        }
        Ok(Self { rank, ranks, links: links.into_iter().map(|(_, link)| link).collect() })
    }

    /// Gives `mine` to every rank, and returns what each gave.
    pub fn gather(&self, mine: &[u32]) -> io::Result<Vec<Vec<u32>>> {
        if self.rank > 0 {
            send(&self.links[0], mine)?;
            return (0..self.ranks).map(|_| receive(&self.links[0])).collect();
        }
        let all = [Ok(mine.to_vec())].into_iter().chain(self.links.iter().map(receive));
        let all = all.collect::<io::Result<Vec<_>>>()?;
        for link in &self.links {
            all.iter().try_for_each(|words| send(link, words))?;
        }
        Ok(all)
    }
}

fn send(mut link: &UnixStream, words: &[u32]) -> io::Result<()> {
    link.write_all([&[words.len() as u32], words].concat().as_bytes())
}

fn receive(mut link: &UnixStream) -> io::Result<Vec<u32>> {
    let mut count = 0_u32;
    link.read_exact(count.as_mut_bytes())?;
    let mut words = vec![0_u32; count as usize];
    link.read_exact(words.as_mut_bytes())?;
    Ok(words)
}
