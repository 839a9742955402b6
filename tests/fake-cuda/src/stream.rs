//! Copies, and the streams that put them off.

use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cuda_sys::CU_STREAM_NON_BLOCKING;

use crate::address_space::Pages;
use crate::memory::{Kind, Region};
use crate::state::*;

/// The default stream is null, and the next two numbers name its two flavours.
const LAST_DEFAULT_STREAM: usize = 2;

const HIGHEST_PRIORITY: c_int = -5;

pub struct Stream {
    pub context: usize,
    /// Whether it is non-blocking and of the highest priority.
    pub urgent: bool,
    pending: Vec<Work>,
    /// Whether a query has found the pending copies unfinished.
    queried: bool,
}

enum Work {
    Copy(Transfer),
    Store(Span, u64),
}

/// Bytes that the CPU can reach.
struct Span {
    address: u64,
    len: u64,
    pageable: bool,
    _keep_alive: Option<Arc<Pages>>,
}

/// A copy. Its two sides are equally long.
struct Transfer {
    to: Vec<Span>,
    from: Vec<Span>,
}

impl Transfer {
    fn run(mut self) {
        let (mut to, mut from) = (0, 0);
        while let (Some(target), Some(source)) = (self.to.get_mut(to), self.from.get_mut(from)) {
            let len = target.len.min(source.len);
            // SAFETY: each span is of pages that it keeps alive, or of the caller's own memory.
            unsafe {
                ptr::copy(source.address as *const u8, target.address as *mut u8, len as usize)
            };
            for (span, index) in [(target, &mut to), (source, &mut from)] {
                span.address += len;
                span.len -= len;
                *index += usize::from(span.len == 0);
            }
        }
    }
}

impl Stream {
    fn drain(&mut self) {
        for work in self.pending.drain(..) {
            match work {
                Work::Copy(transfer) => transfer.run(),
                Work::Store(span, value) => {
                    // SAFETY: the span is an aligned word of pages that it keeps alive.
                    let word = unsafe { AtomicU64::from_ptr(span.address as *mut u64) };
                    word.store(value, Ordering::Release);
                }
            }
        }
        self.queried = false;
    }
}

impl State {
    /// Where the bytes of a range are. It must lie in one allocation, or in accessible mappings.
    fn spans(&self, address: u64, len: u64) -> Result<Vec<Span>> {
        let end = address.checked_add(len).filter(|_| address != 0).ok_or(INVALID_VALUE)?;
        let regions = match self.region(address) {
            None if self.addresses.overlaps(address, len) => return Err(INVALID_VALUE),
            None => return Ok(vec![Span { address, len, pageable: true, _keep_alive: None }]),
            Some(region) if end <= region.end() => vec![region.clone()],
            Some(_) => self.mappings(address, len)?,
        };
        let spans = regions.into_iter().map(|region| {
            require(
                !matches!(region.kind, Kind::Mapping { accessible: false, .. }),
                INVALID_VALUE,
            )?;
            let start = address.max(region.start);
            let bytes = region.pages.as_ref().map_or(region.start, |pages| pages.address);
            Ok(Span {
                address: bytes + (start - region.start),
                len: end.min(region.end()) - start,
                pageable: false,
                _keep_alive: region.pages,
            })
        });
        spans.collect()
    }

    /// A stream of the current context.
    fn stream(&mut self, handle: usize) -> Result<&mut Stream> {
        self.stale_streams += u64::from(!self.streams.contains_key(&handle));
        let (context, _) = self.current()?;
        let stream = self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)?;
        self.urgent_work += u64::from(stream.urgent);
        require(stream.context == context, INVALID_CONTEXT).map(|()| stream)
    }

    fn check_not_on_another_gpu(&self, address: u64) -> Result {
        let (_, device) = self.current()?;
        let gpu = self.region(address).and_then(Region::gpu);
        require(gpu.is_none_or(|gpu| gpu == device), INVALID_CONTEXT)
    }

    pub fn write_value(
        &mut self,
        stream: usize,
        address: u64,
        value: u64,
        flags: c_uint,
    ) -> Result {
        self.check_not_on_another_gpu(address)?;
        require(flags <= 1 && address.is_multiple_of(8), INVALID_VALUE)?;
        let word = self.spans(address, 8)?.pop().filter(|span| !span.pageable);
        let store = Work::Store(word.ok_or(INVALID_VALUE)?, value);
        self.stream(stream).map(|stream| stream.pending.push(store))
    }

    pub fn copy_async(&mut self, to: u64, from: u64, len: u64, stream: usize) -> Result {
        self.current()?;
        if len == 0 {
            return Ok(());
        }
        let transfer = Transfer { to: self.spans(to, len)?, from: self.spans(from, len)? };
        if stream <= LAST_DEFAULT_STREAM {
            self.device_waits += 1;
            transfer.run();
            return Ok(());
        }
        self.check_not_on_another_gpu(to).and(self.check_not_on_another_gpu(from))?;
        let pageable = transfer.to[0].pageable || transfer.from[0].pageable;
        let stream = self.stream(stream)?;
        stream.pending.push(Work::Copy(transfer));
        if pageable {
            stream.drain();
        }
        Ok(())
    }

    pub fn copy_in_async(&mut self, to: u64, from: u64, len: u64, stream: usize) -> Result {
        let sides = self.region(to).is_some() && !self.addresses.overlaps(from, len);
        self.current().and(require(sides || len == 0, INVALID_VALUE))?;
        self.copy_async(to, from, len, stream)
    }

    pub fn copy_out_async(&mut self, to: u64, from: u64, len: u64, stream: usize) -> Result {
        let sides = self.region(from).is_some() && !self.addresses.overlaps(to, len);
        self.current().and(require(sides || len == 0, INVALID_VALUE))?;
        self.copy_async(to, from, len, stream)
    }

    pub fn copy(&mut self, to: u64, from: u64, len: u64) -> Result {
        self.copy_async(to, from, len, 0)
    }

    pub fn copy_in(&mut self, to: u64, from: u64, len: u64) -> Result {
        self.copy_in_async(to, from, len, 0)
    }

    pub fn copy_out(&mut self, to: u64, from: u64, len: u64) -> Result {
        self.copy_out_async(to, from, len, 0)
    }

    pub fn create_stream(&mut self, out: Out<usize>, flags: c_uint) -> Result {
        self.create_priority_stream(out, flags, 0)
    }

    pub fn priority_range(&self, least: Out<c_int>, greatest: Out<c_int>) -> Result {
        self.current()?;
        put(least, 0).and(put(greatest, HIGHEST_PRIORITY))
    }

    pub fn create_priority_stream(
        &mut self,
        out: Out<usize>,
        flags: c_uint,
        priority: c_int,
    ) -> Result {
        let (context, _) = self.current()?;
        require(flags <= 1, INVALID_VALUE)?;
        let handle = self.new_id() as usize * 0x100;
        put(out, handle)?;
        let urgent = flags == CU_STREAM_NON_BLOCKING && priority <= HIGHEST_PRIORITY;
        self.streams
            .insert(handle, Stream { context, urgent, pending: Vec::new(), queried: false });
        Ok(())
    }

    pub fn destroy_stream(&mut self, handle: usize) -> Result {
        self.stream(handle)?.drain();
        self.streams.remove(&handle);
        Ok(())
    }

    pub fn query_stream(&mut self, handle: usize) -> Result {
        if handle > LAST_DEFAULT_STREAM {
            let stream = self.stream(handle)?;
            if !stream.pending.is_empty() && !stream.queried {
                stream.queried = true;
                return Err(NOT_READY);
            }
        }
        self.synchronize_stream(handle)
    }

    pub fn synchronize_stream(&mut self, handle: usize) -> Result {
        self.check_not_capturing()?;
        if handle <= LAST_DEFAULT_STREAM {
            self.device_waits += 1;
            return self.current().map(drop);
        }
        self.stream(handle).map(Stream::drain)
    }

    pub fn synchronize_context(&mut self) -> Result {
        let (context, _) = self.current()?;
        self.device_waits += 1;
        self.streams
            .values_mut()
            .filter(|stream| stream.context == context)
            .for_each(Stream::drain);
        Ok(())
    }
}
