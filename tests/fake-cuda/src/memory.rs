//! Device, managed and pinned memory.

use std::ffi::c_uint;
use std::sync::Arc;

use cuda_sys::{
    CU_MEM_LOCATION_TYPE_DEVICE, CU_MEMHOSTREGISTER_IOMEMORY, CUdevice, CUmemAllocationProp,
};

use crate::address_space::Pages;
use crate::state::*;

/// The unit in which a third party maps GPU memory. No two allocations share one.
const GPU_PAGE: u64 = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    Managed,
    Pinned,
    /// The application's own memory, pinned by `cuMemHostRegister`.
    Registered,
    Mapping {
        handle: u64,
        properties: CUmemAllocationProp,
        accessible: bool,
    },
}

/// One allocation, or one VMM mapping.
#[derive(Clone)]
pub struct Region {
    pub start: u64,
    pub len: u64,
    pub kind: Kind,
    pub device: CUdevice,
    /// Its owner. A mapping has none, which is 0.
    pub context: usize,
    pub buffer_id: u64,
    /// Where the bytes are, unless they are the application's.
    pub pages: Option<Arc<Pages>>,
}

impl Region {
    pub fn end(&self) -> u64 {
        self.start + self.len
    }

    /// The GPU that holds its bytes, unless the host does.
    pub fn gpu(&self) -> Option<CUdevice> {
        let on_gpu = match self.kind {
            Kind::Mapping { properties, .. } => {
                properties.location.type_ == CU_MEM_LOCATION_TYPE_DEVICE
            }
            kind => kind == Kind::Device,
        };
        on_gpu.then_some(self.device)
    }
}

impl State {
    pub fn region(&self, address: u64) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        (address < region.end()).then_some(region)
    }

    pub fn any_region_in(&self, address: u64, len: u64) -> bool {
        let last = self.regions.range(..address.saturating_add(len)).next_back();
        last.is_some_and(|(_, region)| region.end() > address)
    }

    pub fn forget(&mut self, start: u64) {
        if self.regions.remove(&start).is_some_and(|region| region.kind == Kind::Device) {
            self.addresses.give_back(start);
        }
    }

    fn add(&mut self, kind: Kind, start: u64, len: u64, pages: Option<Pages>) -> Result {
        let (context, device) = self.current()?;
        let (buffer_id, pages) = (self.new_id(), pages.map(Arc::new));
        self.regions.insert(start, Region { start, len, kind, device, context, buffer_id, pages });
        Ok(())
    }

    fn allocate(&mut self, kind: Kind, out: Out<u64>, len: u64) -> Result {
        self.current()?;
        self.check_not_capturing()?;
        require(len > 0 && out.is_some(), INVALID_VALUE)?;
        // The page to spare fills up the last, and keeps one host allocation from the next.
        let pages = Pages::writable(len.saturating_add(GPU_PAGE))?;
        let start = match kind {
            Kind::Device => self.addresses.take(len, GPU_PAGE)?,
            _ => pages.address,
        };
        self.add(kind, start, len, Some(pages))?;
        put(out, start)
    }

    fn free(&mut self, kinds: &[Kind], start: u64, otherwise: Code) -> Result {
        self.check_not_capturing()?;
        self.synchronize_context()?;
        require(self.regions.get(&start).is_some_and(|r| kinds.contains(&r.kind)), otherwise)?;
        self.forget(start);
        Ok(())
    }

    pub fn alloc_device(&mut self, out: Out<u64>, len: u64) -> Result {
        self.allocate(Kind::Device, out, len)
    }

    pub fn alloc_managed(&mut self, out: Out<u64>, len: u64, flags: c_uint) -> Result {
        require(matches!(flags, 1 | 2), INVALID_VALUE)?;
        self.allocate(Kind::Managed, out, len)
    }

    pub fn alloc_pinned(&mut self, out: Out<u64>, len: u64) -> Result {
        self.allocate(Kind::Pinned, out, len)
    }

    pub fn alloc_pinned_with_flags(&mut self, out: Out<u64>, len: u64, _flags: c_uint) -> Result {
        self.alloc_pinned(out, len)
    }

    pub fn free_device(&mut self, start: u64) -> Result {
        self.free(&[Kind::Device, Kind::Managed], start, INVALID_VALUE)
    }

    pub fn free_pinned(&mut self, start: u64) -> Result {
        self.free(&[Kind::Pinned], start, INVALID_VALUE)
    }

    pub fn register_host(&mut self, start: u64, len: u64, flags: c_uint) -> Result {
        self.check_not_capturing()?;
        require(self.knobs.maps_io || flags & CU_MEMHOSTREGISTER_IOMEMORY == 0, NOT_PERMITTED)?;
        let sane = start != 0 && len != 0 && start.checked_add(len).is_some();
        require(sane && !self.addresses.overlaps(start, len), INVALID_VALUE)?;
        require(!self.any_region_in(start, len), HOST_MEMORY_ALREADY_REGISTERED)?;
        self.add(Kind::Registered, start, len, None)
    }

    pub fn unregister_host(&mut self, start: u64) -> Result {
        self.free(&[Kind::Registered], start, HOST_MEMORY_NOT_REGISTERED)
    }

    /// With unified addressing, a GPU has the CPU's address for pinned memory.
    pub fn device_pointer(&self, out: Out<u64>, address: u64, flags: c_uint) -> Result {
        self.current()?;
        let is_pinned = |region: &Region| matches!(region.kind, Kind::Pinned | Kind::Registered);
        require(flags == 0 && self.region(address).is_some_and(is_pinned), INVALID_VALUE)?;
        put(out, address)
    }

    /// An address at which the CPU reaches the GPU page at `start`, as through the GPU's BAR.
    pub fn map_page(&mut self, start: u64) -> Option<u64> {
        let region = self.region(start).filter(|region| self.rdma_capable(region))?;
        let pages = region.pages.clone().filter(|_| start.is_multiple_of(GPU_PAGE))?;
        let alias = pages.address + (start - region.start);
        self.aliases.push((alias, pages));
        Some(alias)
    }

    /// As [`Self::map_page`], from any address to the end of its allocation or mapping. Gives the
    /// CPU's address, and how many bytes lie behind it.
    pub fn map_rest(&mut self, start: u64) -> Option<(u64, u64)> {
        let page = start - start % GPU_PAGE;
        let end = self.region(page)?.end().next_multiple_of(GPU_PAGE);
        Some((self.map_page(page)? + (start - page), end - start))
    }

    pub fn unmap_page(&mut self, alias: u64) {
        let is_in_page = |(page, _): &(u64, _)| (*page..page + GPU_PAGE).contains(&alias);
        if let Some(index) = self.aliases.iter().position(is_in_page) {
            self.aliases.swap_remove(index);
        }
    }

    /// For VMM memory this is one mapping, not the reservation.
    pub fn address_range(&self, start: Out<u64>, len: Out<u64>, address: u64) -> Result {
        self.current()?;
        let region = self.region(address).ok_or(NOT_FOUND)?;
        for (out, value) in [(start, region.start), (len, region.len)] {
            out.map(|out| out.write(value));
        }
        Ok(())
    }
}
