//! DMA-BUF export, and the fall back to registration by address.

use rustix::io::{FdFlags, fcntl_getfd};
use weft_gpu::{Access, DmaBuf, Error, NoDmaBuf};
use weft_test_gpu::{Buffer, DmaBufRecord, Place, SEGMENT, with_log};

use crate::Rig;

const EXPORT: &str = "cuMemGetHandleForAddressRange";

fn access(rig: &Rig, buffer: &Buffer, allow_dmabuf: bool) -> Result<DmaBuf, NoDmaBuf> {
    let before = rig.state();
    let prepared = rig.driver.prepare(buffer.address(), buffer.size(), allow_dmabuf).unwrap();
    assert_eq!(rig.state(), before);
    assert_eq!(prepared.memory.identity, rig.identity(buffer, 0..buffer.size()));
    match prepared.access {
        Access::DmaBuf(dmabuf) => Ok(dmabuf),
        Access::Address(reason) => Err(reason),
    }
}

#[test]
fn an_unaligned_range_is_exported_as_whole_pages() {
    let rig = Rig::new(&[]);
    let page = rustix::param::page_size() as u64;
    let buffer = rig.gpu.alloc(SEGMENT).unwrap();
    let prepared = rig.driver.prepare(buffer.address() + 2 * page - 1, 2, true).unwrap();
    let Access::DmaBuf(dmabuf) = prepared.access else { panic!("{prepared:?}") };
    assert_eq!((dmabuf.base, dmabuf.offset, dmabuf.len), (buffer.address() + page, page - 1, 2));
    let record = DmaBufRecord::read(&dmabuf.fd).unwrap();
    assert_eq!((record.address, record.len), (dmabuf.base, 2 * page));
    assert_eq!(fcntl_getfd(&dmabuf.fd), Ok(FdFlags::CLOEXEC));
}

#[test]
fn one_dmabuf_spans_several_segments() {
    let rig = Rig::new(&[]);
    let buffer = rig.gpu.alloc_segments(3).unwrap();
    let record = DmaBufRecord::read(access(&rig, &buffer, true).unwrap().fd).unwrap();
    assert_eq!((record.address, record.len), (buffer.address(), 3 * SEGMENT as u64));
}

#[test]
fn the_pcie_mapping_is_tried_first_where_the_driver_knows_it() {
    for (version, supported, calls) in [("12080", "1", 1), ("12080", "0", 2), ("12060", "1", 1)] {
        let rig =
            Rig::new(&[("FAKE_CUDA_VERSION", version), ("FAKE_CUDA_PCIE_MAPPING", supported)]);
        let (dmabuf, lines) = with_log(|| access(&rig, &rig.gpu.alloc(100).unwrap(), true));
        dmabuf.unwrap();
        assert_eq!((rig.stand_in.count(EXPORT), lines), (calls, vec![]), "{version}");
    }
}

#[test]
fn a_c2c_gpu_that_gets_no_pcie_mapping_is_logged_once_with_the_cause() {
    for (version, supported, cause) in
        [("12080", "1", None), ("12080", "0", Some(EXPORT)), ("12060", "1", Some("CUDA 12.8"))]
    {
        let rig = Rig::new(&[
            ("FAKE_CUDA_C2C", "1"),
            ("FAKE_CUDA_VERSION", version),
            ("FAKE_CUDA_PCIE_MAPPING", supported),
        ]);
        let buffer = rig.gpu.alloc(100).unwrap();
        let (_, lines) = with_log(|| [(); 2].map(|()| access(&rig, &buffer, true).unwrap()));
        assert_eq!(lines.len(), usize::from(cause.is_some()), "{lines:?}");
        assert!(cause.is_none_or(|cause| lines[0].contains(cause)), "{lines:?}");
    }
}

#[test]
fn export_finds_a_context_on_the_memorys_gpu_whatever_is_current() {
    let rig = Rig::new(&[]);
    let owner = rig.cuda.primary(1).unwrap();
    for buffer in [owner.alloc(100).unwrap(), owner.alloc_segments(1).unwrap()] {
        for current in [&rig.gpu, &owner] {
            current.make_current().unwrap();
            assert!(access(&rig, &buffer, true).is_ok());
        }
        rig.cuda.clear_current().unwrap();
        assert!(access(&rig, &buffer, true).is_ok());
    }
}

#[test]
fn export_never_creates_a_primary_context() {
    let rig = Rig::new(&[]);
    let created = rig.cuda.create_context(1).unwrap();
    let (plain, vmm) = (created.alloc(100).unwrap(), created.alloc_segments(1).unwrap());
    let retained = rig.stand_in.count("cuDevicePrimaryCtxRetain");
    assert!(access(&rig, &plain, true).is_ok());
    assert!(matches!(access(&rig, &vmm, true), Err(NoDmaBuf::Refused(_))));
    created.make_current().unwrap();
    assert!(access(&rig, &vmm, true).is_ok());
    assert_eq!(rig.stand_in.count("cuDevicePrimaryCtxRetain"), retained);
}

#[test]
fn without_a_dmabuf_memory_goes_by_address_with_the_reason() {
    for (knobs, allow_dmabuf, words) in [
        (&[][..], false, "switched off"),
        (&[("FAKE_CUDA_VERSION", "11040")], true, "the CUDA 11.4 driver cannot"),
        (&[("FAKE_CUDA_DMABUF", "0")], true, "open kernel module"),
        (&[("FAKE_CUDA_FAIL", EXPORT)], true, "ForAddressRange failed: CUDA_ERROR_UNKNOWN"),
    ] {
        let rig = Rig::new(knobs);
        let reason = access(&rig, &rig.gpu.alloc(100).unwrap(), allow_dmabuf).unwrap_err();
        assert!(reason.to_string().contains(words), "{reason}");
    }
}

#[test]
fn memory_that_no_nic_can_use_is_refused_with_a_remedy() {
    let rig = Rig::new(&[]);
    let refusal =
        |buffer: Buffer| rig.driver.prepare(buffer.address(), buffer.size(), true).unwrap_err();
    let managed = refusal(rig.gpu.alloc_managed(100).unwrap());
    let no_rdma = refusal(rig.gpu.alloc_vmm(&[Place::Gpu(0), Place::GpuWithoutRdma(0)]).unwrap());
    assert!(matches!(managed, Error::Managed { .. }), "{managed}");
    assert!(matches!(no_rdma, Error::NotRdmaCapable { .. }), "{no_rdma}");
    assert!([managed, no_rdma].iter().all(|error| error.to_string().contains("ncclMemAlloc")));

    assert!(matches!(refusal(rig.gpu.alloc_pinned(100).unwrap()), Error::NotGpuMemory { .. }));
    let address = rig.gpu.alloc(100).unwrap().address();
    assert_eq!(rig.driver.prepare(address, 100, true).err(), Some(Error::NotGpuMemory { address }));
}
