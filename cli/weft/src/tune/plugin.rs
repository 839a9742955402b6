//! Steering the tuner of the plugin that NCCL loads in this process.

use std::ffi::{CStr, CString, c_uint};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use weft_tuner::trials::{SYMBOL, Seen, Table};
use weft_tuner::{Rule, TunerFile};

use crate::library;

pub struct Trials(Table);

impl Trials {
    pub fn load(plugin: &Path) -> Result<Self> {
        let library = library::open(plugin).context("cannot load the plugin")?;
        // SAFETY: a symbol of that name is this table, and the library stays open.
        let table = unsafe { library.get::<*const Table>(SYMBOL.as_bytes()).map(|table| **table) };
        table
            .map(Self)
            .with_context(|| format!("{} is not a Weft that can be tuned", plugin.display()))
    }

    /// Makes these the only rules.
    pub fn use_rules(&self, rules: &[Rule]) -> Result<()> {
        let text =
            CString::new(TunerFile { rules: rules.to_vec(), ..TunerFile::default() }.to_string())?;
        // SAFETY: `text` is a C string that outlives the call.
        check("take rules", unsafe { (self.0.use_rules)(text.as_ptr()) })
    }

    /// What the tuner saw of the last collective since the rules were set.
    pub fn observe(&self) -> Result<Seen> {
        let mut seen = Seen::default();
        // SAFETY: the pointer is to a local.
        check("say what it saw", unsafe { (self.0.observe)(&mut seen) })?;
        ensure!(
            seen.shape.ranks > 0,
            "NCCL does not ask Weft's tuner; NCCL_DEBUG=INFO shows which it took"
        );
        Ok(seen)
    }

    /// A file that has the conditions of this process, and no rules.
    pub fn describe(&self) -> Result<TunerFile> {
        let mut text = [0_u8; 4096];
        // SAFETY: the buffer has that many bytes.
        check("describe this host", unsafe {
            (self.0.describe)(text.as_mut_ptr().cast(), text.len())
        })?;
        Ok(TunerFile::parse(CStr::from_bytes_until_nul(&text)?.to_bytes())?)
    }
}

fn check(task: &str, status: c_uint) -> Result<()> {
    ensure!(status == 0, "the plugin cannot {task}; NCCL_DEBUG=WARN shows why");
    Ok(())
}
