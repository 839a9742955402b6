//! GPU pages that GDRCopy has mapped for the CPU.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::path::Path;
use std::{io, ptr};

use gdrcopy_sys::{Api, GDR_PIN_FLAG_FORCE_PCIE, GPU_PAGE_SIZE, gdr_mh_t, gdr_t};
use parking_lot::Mutex;

/// The most pages that stay mapped. Each takes some of the GPU's BAR space, and with some drivers a
/// file descriptor.
const MAX_PAGES: usize = 128;

const PAGE: u64 = GPU_PAGE_SIZE as u64;

/// Serialises calls to GDRCopy, which keeps counters for the whole process and has no lock of its
/// own.
static LIBRARY: Mutex<()> = Mutex::new(());

struct Page {
    start: u64,
    /// `None` if GDRCopy refused to map the page. The refusal is remembered so that every signal
    /// does not ask again.
    mapping: Option<Mapping>,
}

#[derive(Clone, Copy)]
struct Mapping {
    pin: gdr_mh_t,
    base: *mut c_void,
}

/// A connection to GDRCopy, and a cache of the pages that recent adds went to.
pub(super) struct Mappings {
    api: Api,
    gdr: gdr_t,
    /// The most recently used page comes last.
    pages: Vec<Page>,
    refusal_logged: bool,
    /// True on a GPU with a C2C link, until the first failure to pin through PCIe has been logged.
    expects_pcie: bool,
}

// SAFETY: neither the connection nor its mappings belong to a thread.
unsafe impl Send for Mappings {}

impl Mappings {
    pub fn open(path: &Path, has_c2c_link: bool) -> Result<Self, String> {
        let _library = LIBRARY.lock();
        // SAFETY: this is the system's GDRCopy, or the one that the user named in its place.
        let api = unsafe { Api::open(path.as_os_str()) }.map_err(|error| error.to_string())?;
        // SAFETY: the call takes no argument.
        let gdr = unsafe { (api.gdr_open)() };
        if gdr.is_null() {
            return Err(format!("{} cannot open its driver, gdrdrv", path.display()));
        }
        Ok(Self {
            api,
            gdr,
            pages: Vec::with_capacity(MAX_PAGES),
            refusal_logged: false,
            expects_pcie: has_c2c_link,
        })
    }

    /// Adds to each aligned word in turn, and stops at the first word that cannot be mapped.
    /// Returns how many adds were done.
    pub fn add_all(&mut self, adds: impl Iterator<Item = (u64, u64)>) -> usize {
        let (mut done, mut last) = (0, None);
        for (address, value) in adds {
            let Some(word) = self.word(address) else { break };
            // SAFETY: the word is mapped and aligned, so each access is a single one.
            unsafe { word.write_volatile(word.read_volatile().wrapping_add(value)) };
            fence();
            (done, last) = (done + 1, Some(word));
        }
        if let Some(word) = last {
            // Stores over PCIe are not acknowledged, but they have landed once a later read
            // returns.
            // SAFETY: the word is still mapped. At most one other page has been looked up since,
            // and that cannot have evicted the most recently used page.
            unsafe { word.read_volatile() };
            fence();
        }
        done
    }

    pub fn forget(&mut self, range: &Range<u64>) {
        let overlaps =
            |page: &Page| page.start < range.end && range.start / PAGE <= page.start / PAGE;
        while let Some(index) = self.pages.iter().position(overlaps) {
            self.evict(index);
        }
    }

    fn word(&mut self, address: u64) -> Option<*mut u64> {
        let start = address - address % PAGE;
        let page = match self.pages.iter().rposition(|page| page.start == start) {
            Some(index) => self.pages.remove(index),
            None => self.admit(start),
        };
        let mapping = page.mapping;
        self.pages.push(page);
        Some(mapping?.base.wrapping_byte_add((address - start) as usize).cast())
    }

    fn admit(&mut self, start: u64) -> Page {
        if self.pages.len() == MAX_PAGES {
            self.evict(0);
        }
        let mapping = self.map(start);
        if let Err(error) = &mapping
            && !std::mem::replace(&mut self.refusal_logged, true)
        {
            log::info!(
                "GIN: GDRCopy cannot map the GPU page at {start:#x}: {error}; \
                 signals in such pages go another way"
            );
        }
        Page { start, mapping: mapping.ok() }
    }

    fn map(&mut self, start: u64) -> io::Result<Mapping> {
        let _library = LIBRARY.lock();
        let (api, gdr, len) = (&self.api, self.gdr, GPU_PAGE_SIZE);
        let (mut pin, mut base) = (gdr_mh_t::default(), ptr::null_mut());
        // A signal that goes through PCIe takes the same path as the NIC's data, and so cannot
        // overtake that data. A GPU that has only PCIe refuses the flag.
        let forced = match api.gdr_pin_buffer_v2 {
            Some(pin_with_flags) => {
                // SAFETY: the connection is open, and the call writes one handle.
                check(unsafe { pin_with_flags(gdr, start, len, GDR_PIN_FLAG_FORCE_PCIE, &mut pin) })
            }
            None => Err(io::Error::other("this GDRCopy has no gdr_pin_buffer_v2")),
        };
        if let Err(why) = forced {
            if std::mem::take(&mut self.expects_pcie) {
                log::info!(
                    "GIN: GDRCopy cannot map signals through PCIe, and tries the C2C link: {why}"
                );
            }
            // SAFETY: the connection is open, and the call writes one handle.
            check(unsafe { (api.gdr_pin_buffer)(gdr, start, len, 0, 0, &mut pin) })?;
        }
        // SAFETY: the page is pinned, and the call writes one pointer.
        let mapped = check(unsafe { (api.gdr_map)(gdr, pin, &mut base, len) });
        if mapped.is_err() {
            // SAFETY: this function made the pin, and does not use it again.
            unsafe { (api.gdr_unpin_buffer)(gdr, pin) };
        }
        mapped.map(|()| Mapping { pin, base })
    }

    fn evict(&mut self, index: usize) {
        let Some(Mapping { pin, base }) = self.pages.remove(index).mapping else { return };
        let _library = LIBRARY.lock();
        // SAFETY: the page has left the cache, so its mapping and its pin are not used again.
        unsafe {
            (self.api.gdr_unmap)(self.gdr, pin, base, GPU_PAGE_SIZE);
            (self.api.gdr_unpin_buffer)(self.gdr, pin);
        }
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        self.forget(&(0..u64::MAX));
        let _library = LIBRARY.lock();
        // SAFETY: this value owns the connection, and is being dropped.
        unsafe { (self.api.gdr_close)(self.gdr) };
    }
}

fn check(code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}

/// Drains the write-combining buffers, and orders accesses to a device. An atomic fence is only
/// bound to order ordinary memory among CPUs.
fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe {
        std::arch::x86_64::_mm_mfence();
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes neither registers nor memory.
    unsafe {
        std::arch::asm!("dsb sy", options(nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    compile_error!("no fence for write-combined memory is known for this architecture");
}
