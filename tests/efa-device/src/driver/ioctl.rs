//! One verbs ioctl, read from its caller's memory.

use std::rc::Rc;

use efa_model::error::{EINVAL, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Outcome;
use crate::abi::verbs::{Attribute, Header, attribute, command};
use crate::process::Process;

pub struct Ioctl {
    pub method: (u16, u16),
    process: Rc<Process>,
    /// The address of the attributes in the caller's memory.
    address: u64,
    attributes: Vec<Attribute>,
}

impl Ioctl {
    pub fn read(process: Rc<Process>, address: u64) -> Result<Self> {
        let mut header = Header::default();
        process.read(address, header.as_mut_bytes())?;
        let address = address + size_of::<Header>() as u64;
        let mut attributes = vec![Attribute::default(); header.attributes.into()];
        process.read(address, attributes.as_mut_bytes())?;
        Ok(Self { method: (header.object, header.method), process, address, attributes })
    }

    pub fn has(&self, id: u16) -> bool {
        self.find(id).is_ok()
    }

    /// Reads an input. Older libraries pass shorter structs, whose missing fields are taken as
    /// zeros.
    pub fn input<T: FromBytes>(&self, id: u16) -> Result<T> {
        self.input_after(id, 0)
    }

    /// The handle of the object that an attribute names.
    pub fn handle(&self, id: u16) -> Result<u32> {
        Ok(self.find(id)?.1.data as u32)
    }

    /// The number of the wrapped command, whichever form it has.
    pub fn command(&self) -> Result<u32> {
        Ok(self.input::<u32>(attribute::COMMAND)? & !command::EXTENDED)
    }

    /// The arguments of a wrapped command that has a response. In its plain form they follow the
    /// address of that response.
    pub fn arguments<T: FromBytes>(&self) -> Result<T> {
        let is_extended = self.input::<u32>(attribute::COMMAND)? & command::EXTENDED != 0;
        self.input_after(attribute::CORE_IN, if is_extended { 0 } else { size_of::<u64>() })
    }

    /// Fills an output, if the caller has asked for it: as much as fits, and zeros after that.
    pub fn output(&self, id: u16, value: &(impl IntoBytes + Immutable)) -> Result<()> {
        let Ok((place, found)) = self.find(id) else { return Ok(()) };
        let mut bytes = value.as_bytes().to_vec();
        bytes.resize(found.len.into(), 0);
        self.process.write(found.data, &bytes)?;
        let written = Attribute { flags: found.flags | attribute::VALID_OUTPUT, ..found };
        self.process.write(place, written.as_bytes())
    }

    /// Gives the caller the handle of a new object, which goes into the attribute itself.
    pub fn output_handle(&self, id: u16, handle: u32) -> Result<()> {
        let (place, found) = self.find(id)?;
        self.process.write(place, Attribute { data: handle.into(), ..found }.as_bytes())
    }

    /// Ends a wrapped command, with the response that any driver gives and the one that efa adds.
    pub fn respond(
        &self,
        core: &(impl IntoBytes + Immutable),
        driver: &(impl IntoBytes + Immutable),
    ) -> Outcome {
        self.output(attribute::CORE_OUT, core)?;
        Ok(self.output(attribute::DRIVER_OUT, driver)?)
    }

    fn input_after<T: FromBytes>(&self, id: u16, skipped: usize) -> Result<T> {
        let (_, found) = self.find(id)?;
        let mut bytes = vec![0; found.len.into()];
        match found.data.as_bytes().get(..bytes.len()) {
            Some(inline) => bytes.copy_from_slice(inline),
            None => self.process.read(found.data, &mut bytes)?,
        }
        bytes.resize(skipped + size_of::<T>(), 0);
        Ok(T::read_from_bytes(&bytes[skipped..]).expect("the size of a T"))
    }

    /// An attribute, and its address.
    fn find(&self, id: u16) -> Result<(u64, Attribute)> {
        let index = self.attributes.iter().position(|found| found.id == id).ok_or(EINVAL)?;
        Ok((self.address + (index * size_of::<Attribute>()) as u64, self.attributes[index]))
    }
}
