//! The many calls that post an operation, each reduced to one [`Call`].

use std::ffi::c_void;

use libfabric_sys::*;

use super::endpoint::Endpoint;
use super::object::state;
use super::{call, items};
use crate::error::{ENOSYS, EOPNOTSUPP, Result, Rule};
use crate::nic::{Post, Tag, Verb};

pub static MSG: fi_ops_msg = table!(fi_ops_msg {
    recv: fi_recv,
    recvv: fi_recvv,
    recvmsg: fi_recvmsg,
    send: fi_send,
    sendv: fi_sendv,
    sendmsg: fi_sendmsg,
    senddata: fi_senddata,
    inject: fi_inject,
    injectdata: fi_injectdata,
});

pub static TAGGED: fi_ops_tagged = table!(fi_ops_tagged {
    recv: fi_trecv,
    recvv: fi_trecvv,
    recvmsg: fi_trecvmsg,
    send: fi_tsend,
    sendv: fi_tsendv,
    sendmsg: fi_tsendmsg,
    senddata: fi_tsenddata,
    inject: fi_tinject,
    injectdata: fi_tinjectdata,
});

pub static RMA: fi_ops_rma = table!(fi_ops_rma {
    read: fi_read,
    readv: fi_readv,
    readmsg: fi_readmsg,
    write: fi_write,
    writev: fi_writev,
    writemsg: fi_writemsg,
    writedata: fi_writedata,
    inject: fi_inject_write,
    injectdata: fi_inject_writedata,
});

type Pointer = *mut c_void;

enum Buffers {
    One(iovec, Pointer),
    Many(*const iovec, *mut Pointer, usize),
}

enum Flags {
    /// The endpoint's defaults.
    Default,
    Given(u64),
    /// The buffer is copied, and success is not reported.
    Inject,
}

struct Call {
    /// `None` for a receive.
    verb: Option<Verb>,
    buffers: Buffers,
    peer: fi_addr_t,
    context: Pointer,
    flags: Flags,
    data: u64,
    carries_data: bool,
    tag: Option<Tag>,
    remote: fi_rma_iov,
    remote_count: usize,
}

const RECEIVE: Option<Verb> = None;
const SEND: Option<Verb> = Some(Verb::Send);
const WRITE: Option<Verb> = Some(Verb::Write);
const READ: Option<Verb> = Some(Verb::Read);

impl Call {
    fn new(verb: Option<Verb>, buffers: Buffers, peer: fi_addr_t, context: Pointer) -> Self {
        let (flags, remote) = (Flags::Default, fi_rma_iov::default());
        Self {
            verb,
            buffers,
            peer,
            context,
            flags,
            data: 0,
            carries_data: false,
            tag: None,
            remote,
            remote_count: 1,
        }
    }

    fn one(
        verb: Option<Verb>,
        buf: *const c_void,
        len: usize,
        desc: Pointer,
        peer: fi_addr_t,
        context: Pointer,
    ) -> Self {
        Self::new(
            verb,
            Buffers::One(iovec { iov_base: buf.cast_mut(), iov_len: len }, desc),
            peer,
            context,
        )
    }

    fn inject(verb: Option<Verb>, buf: *const c_void, len: usize, peer: fi_addr_t) -> Self {
        let null = std::ptr::null_mut();
        Self { flags: Flags::Inject, ..Self::one(verb, buf, len, null, peer, null) }
    }

    fn message(verb: Option<Verb>, msg: &fi_msg, flags: u64) -> Self {
        let buffers = Buffers::Many(msg.msg_iov, msg.desc, msg.iov_count);
        Self {
            flags: Flags::Given(flags),
            data: msg.data,
            ..Self::new(verb, buffers, msg.addr, msg.context)
        }
    }

    fn tagged_message(verb: Option<Verb>, msg: &fi_msg_tagged, flags: u64) -> Self {
        let &fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data } = msg;
        Self::message(verb, &fi_msg { msg_iov, desc, iov_count, addr, context, data }, flags)
            .tag(tag, ignore)
    }

    /// # Safety
    /// The message's remote iovs are valid.
    unsafe fn rma_message(verb: Option<Verb>, msg: &fi_msg_rma, flags: u64) -> Self {
        let &fi_msg_rma { msg_iov, desc, iov_count, addr, rma_iov, rma_iov_count, context, data } =
            msg;
        // SAFETY: the caller promises that the remote iovs are valid.
        let remote = unsafe { items(rma_iov, rma_iov_count) };
        Self {
            remote: remote.first().copied().unwrap_or_default(),
            remote_count: remote.len(),
            ..Self::message(verb, &fi_msg { msg_iov, desc, iov_count, addr, context, data }, flags)
        }
    }

    fn data(self, data: u64) -> Self {
        Self { data, carries_data: true, ..self }
    }

    fn tag(self, bits: u64, ignore: u64) -> Self {
        Self { tag: Some(Tag { bits, ignore }), ..self }
    }

    fn at(self, addr: u64, key: u64) -> Self {
        Self { remote: fi_rma_iov { addr, key, len: 0 }, ..self }
    }

    fn check(&self, endpoint: &Endpoint) -> Result<()> {
        let is_rma = matches!(self.verb, WRITE | READ);
        if self.remote_count != 1 {
            Rule(6).abort(format_args!("an RMA has {} remote iovs", self.remote_count));
        }
        match self.flags {
            _ if is_rma && endpoint.caps & FI_RMA == 0 => Err(EOPNOTSUPP),
            _ if self.tag.is_some() && endpoint.is_direct() => Err(ENOSYS),
            Flags::Given(flags) if flags & (FI_FENCE | FI_MULTI_RECV | FI_PEEK) != 0 => {
                Err(EOPNOTSUPP)
            }
            _ => Ok(()),
        }
    }

    /// # Safety
    /// The call was made from the valid arguments of a post on `endpoint`.
    unsafe fn post(&self, endpoint: *mut fid_ep) -> Result<()> {
        // SAFETY: the caller vouches for the endpoint and the arrays.
        let (endpoint, (iov, descriptors)) = unsafe {
            let buffers = match &self.buffers {
                Buffers::One(iov, desc) => (std::slice::from_ref(iov), std::slice::from_ref(desc)),
                &Buffers::Many(iov, desc, count) => {
                    (items(iov, count), items(desc.cast_const(), count))
                }
            };
            (state::<Endpoint>(endpoint)?, buffers)
        };
        self.check(endpoint)?;
        endpoint.transfer(|nics, enabled| {
            let side = if self.verb == RECEIVE { &enabled.rx } else { &enabled.tx };
            let flags = match self.flags {
                Flags::Default => side.forced_flags | side.default_flags,
                Flags::Given(flags) => side.forced_flags | flags,
                Flags::Inject => FI_INJECT,
            };
            let post = Post {
                iov,
                descriptors,
                peer: self.peer,
                context: self.context.addr(),
                flags: flags | if self.carries_data { FI_REMOTE_CQ_DATA } else { 0 },
                data: self.data,
                tag: self.tag,
                address: self.remote.addr,
                key: self.remote.key,
            };
            match self.verb {
                Some(verb) => nics.post_transmit(enabled.id, verb, &post),
                None => nics.post_receive(enabled.id, &post),
            }
        })
    }
}

/// Defines entry points that take an endpoint and then these arguments.
macro_rules! posts {
    ($($name:ident($($argument:ident: $type:ty),*) => $call:expr;)*) => {$(
        unsafe extern "C" fn $name(endpoint: *mut fid_ep, $($argument: $type),*) -> isize {
            // SAFETY: the arguments are valid for the libfabric call of this name.
            call(stringify!($name), || unsafe { $call.post(endpoint) }) as isize
        }
    )*};
}

type Bytes = *const c_void;
type Iovs = *const iovec;

posts! {
    fi_recv(buf: Pointer, len: usize, desc: Pointer, peer: u64, context: Pointer)
        => Call::one(RECEIVE, buf, len, desc, peer, context);
    fi_recvv(iov: Iovs, desc: *mut Pointer, count: usize, peer: u64, context: Pointer)
        => Call::new(RECEIVE, Buffers::Many(iov, desc, count), peer, context);
    fi_recvmsg(msg: *const fi_msg, flags: u64) => Call::message(RECEIVE, &*msg, flags);
    fi_send(buf: Bytes, len: usize, desc: Pointer, peer: u64, context: Pointer)
        => Call::one(SEND, buf, len, desc, peer, context);
    fi_sendv(iov: Iovs, desc: *mut Pointer, count: usize, peer: u64, context: Pointer)
        => Call::new(SEND, Buffers::Many(iov, desc, count), peer, context);
    fi_sendmsg(msg: *const fi_msg, flags: u64) => Call::message(SEND, &*msg, flags);
    fi_senddata(buf: Bytes, len: usize, desc: Pointer, data: u64, peer: u64, context: Pointer)
        => Call::one(SEND, buf, len, desc, peer, context).data(data);
    fi_inject(buf: Bytes, len: usize, peer: u64) => Call::inject(SEND, buf, len, peer);
    fi_injectdata(buf: Bytes, len: usize, data: u64, peer: u64)
        => Call::inject(SEND, buf, len, peer).data(data);

    fi_trecv(buf: Pointer, len: usize, desc: Pointer, peer: u64, tag: u64, ignore: u64, context: Pointer)
        => Call::one(RECEIVE, buf, len, desc, peer, context).tag(tag, ignore);
    fi_trecvv(iov: Iovs, desc: *mut Pointer, count: usize, peer: u64, tag: u64, ignore: u64, context: Pointer)
        => Call::new(RECEIVE, Buffers::Many(iov, desc, count), peer, context).tag(tag, ignore);
    fi_trecvmsg(msg: *const fi_msg_tagged, flags: u64) => Call::tagged_message(RECEIVE, &*msg, flags);
    fi_tsend(buf: Bytes, len: usize, desc: Pointer, peer: u64, tag: u64, context: Pointer)
        => Call::one(SEND, buf, len, desc, peer, context).tag(tag, 0);
    fi_tsendv(iov: Iovs, desc: *mut Pointer, count: usize, peer: u64, tag: u64, context: Pointer)
        => Call::new(SEND, Buffers::Many(iov, desc, count), peer, context).tag(tag, 0);
    fi_tsendmsg(msg: *const fi_msg_tagged, flags: u64) => Call::tagged_message(SEND, &*msg, flags);
    fi_tsenddata(buf: Bytes, len: usize, desc: Pointer, data: u64, peer: u64, tag: u64, context: Pointer)
        => Call::one(SEND, buf, len, desc, peer, context).data(data).tag(tag, 0);
    fi_tinject(buf: Bytes, len: usize, peer: u64, tag: u64)
        => Call::inject(SEND, buf, len, peer).tag(tag, 0);
    fi_tinjectdata(buf: Bytes, len: usize, data: u64, peer: u64, tag: u64)
        => Call::inject(SEND, buf, len, peer).data(data).tag(tag, 0);

    fi_read(buf: Pointer, len: usize, desc: Pointer, peer: u64, addr: u64, key: u64, context: Pointer)
        => Call::one(READ, buf, len, desc, peer, context).at(addr, key);
    fi_readv(iov: Iovs, desc: *mut Pointer, count: usize, peer: u64, addr: u64, key: u64, context: Pointer)
        => Call::new(READ, Buffers::Many(iov, desc, count), peer, context).at(addr, key);
    fi_readmsg(msg: *const fi_msg_rma, flags: u64) => Call::rma_message(READ, &*msg, flags);
    fi_write(buf: Bytes, len: usize, desc: Pointer, peer: u64, addr: u64, key: u64, context: Pointer)
        => Call::one(WRITE, buf, len, desc, peer, context).at(addr, key);
    fi_writev(iov: Iovs, desc: *mut Pointer, count: usize, peer: u64, addr: u64, key: u64, context: Pointer)
        => Call::new(WRITE, Buffers::Many(iov, desc, count), peer, context).at(addr, key);
    fi_writemsg(msg: *const fi_msg_rma, flags: u64) => Call::rma_message(WRITE, &*msg, flags);
    fi_writedata(buf: Bytes, len: usize, desc: Pointer, data: u64, peer: u64, addr: u64, key: u64, context: Pointer)
        => Call::one(WRITE, buf, len, desc, peer, context).at(addr, key).data(data);
    fi_inject_write(buf: Bytes, len: usize, peer: u64, addr: u64, key: u64)
        => Call::inject(WRITE, buf, len, peer).at(addr, key);
    fi_inject_writedata(buf: Bytes, len: usize, data: u64, peer: u64, addr: u64, key: u64)
        => Call::inject(WRITE, buf, len, peer).at(addr, key).data(data);
}
