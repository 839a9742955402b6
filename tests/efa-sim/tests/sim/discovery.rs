//! What `fi_getinfo` offers, and what endpoints accept before they are enabled.

use std::collections::BTreeSet;
use std::iter::repeat;
use std::ptr::null_mut;

use weft_profiles::Profile;

use crate::fabric::*;
use crate::library;
use crate::scenario::{efa, sim};

#[test]
fn rule_01_direct_is_offered_only_to_hints_that_accept_its_terms() {
    efa("p5").run(|| {
        assert_eq!(ANY.fabrics(), ["efa-direct", "efa"]);
        for hints in [
            Hints { mode: 0, ..ANY },
            Hints { mr_mode: BASIC_MR & !FI_MR_LOCAL, ..ANY },
            Hints { order: FI_ORDER_SAS, ..ANY },
            ANY.and(FI_TAGGED),
        ] {
            assert_eq!(hints.fabrics(), ["efa"]);
        }
        for missing in [FI_MR_VIRT_ADDR, FI_MR_ALLOCATED, FI_MR_PROV_KEY] {
            assert!(Hints { mr_mode: BASIC_MR & !missing, ..ANY }.find().is_empty());
        }
        for cap in [FI_ATOMIC, FI_FENCE, FI_RMA_EVENT] {
            assert!(DIRECT.and(cap).find().is_empty());
        }
    });
}

#[test]
fn rule_02_every_nic_is_listed_in_both_fabrics_with_direct_first() {
    for profile in Profile::ALL {
        efa(profile.name).with("NICS", "0-31").run(|| {
            let (entries, nics) = (Hints { caps: FI_MSG, ..ANY }.find(), profile.nics());
            assert_eq!(entries.len(), 2 * nics.len());
            let fabrics = entries.chunks(nics.len()).zip(["efa-direct", "efa"]);
            for ((entries, fabric), nic) in fabrics.flat_map(|it| repeat(it).zip(&nics)) {
                let name = format!("{}-rdm", nic.ibdev);
                let entry = entries.iter().find(|entry| entry.domain().0 == name).unwrap();
                assert_eq!(entry.fabric(), fabric);
                let described = part(entry.get().nic);
                // SAFETY: the bus is PCI.
                let pci = unsafe { part(described.bus_attr).attr.pci };
                assert_eq!(
                    (pci.domain_id, pci.bus_id, pci.device_id, pci.function_id),
                    (nic.pci.domain, nic.pci.bus, nic.pci.device, nic.pci.function)
                );
                assert_eq!(part(described.link_attr).speed, nic.gbps as usize * 1_000_000_000);
                assert_eq!(text(part(described.device_attr).name), nic.ibdev);
            }
        });
    }
}

#[test]
fn rule_02_generation_1_has_rma_only_by_emulation() {
    for (profile, emulated) in [("p4d", true), ("g5", true), ("p5", false)] {
        efa(profile).run(|| {
            assert_eq!(DIRECT.find().is_empty(), emulated);
            let port = SOFTWARE.domain(0).draft(0);
            let has_reads = port.set(FI_OPT_EFA_USE_DEVICE_RDMA, true) == 0;
            assert_eq!(has_reads, profile != "g5");
            assert_eq!(port.get::<bool>(FI_OPT_EFA_EMULATED_READ), !has_reads);
            assert_eq!(port.get::<bool>(FI_OPT_EFA_EMULATED_WRITE), emulated);
            assert_eq!(port.domain.info.domain().1, FI_PROGRESS_MANUAL);
        });
    }
}

#[test]
fn rule_02_insisting_on_rdma_aborts_where_the_nic_has_none() {
    let insisting = |profile| efa(profile).env("FI_EFA_USE_DEVICE_RDMA", "1");
    insisting("p4d").run(|| assert!(!SOFTWARE.port(0).get::<bool>(FI_OPT_EFA_EMULATED_READ)));
    insisting("g5").aborts("FI_EFA_USE_DEVICE_RDMA=1 was set", || _ = SOFTWARE.port(0));
}

#[test]
fn rule_03_hmem_needs_its_mr_mode() {
    efa("p5").cuda().run(|| {
        assert_ne!(DIRECT.and(FI_HMEM).find()[0].get().caps & FI_HMEM, 0);
        assert_eq!(DIRECT.find()[0].get().caps & FI_HMEM, 0);
        assert!(Hints { mr_mode: BASIC_MR, ..ANY.and(FI_HMEM) }.find().is_empty());
    });
    efa("g5").cuda().run(|| {
        assert!(Hints { caps: FI_MSG | FI_HMEM, ..DIRECT }.find().is_empty());
        // Without GPUDirect, the `efa` fabric has to call CUDA, which API 1.18 allows.
        assert_eq!(SOFTWARE.and(FI_HMEM).find().is_empty(), !library::is_at_least(1, 18));
    });
}

#[test]
fn rule_03_hmem_needs_a_libfabric_with_cuda() {
    // The first variable is for the simulator, and the second for the real provider.
    let without = efa("p5").with("CUDA", 0).env("FI_HMEM", "system");
    without.run(|| assert!(ANY.and(FI_HMEM).find().is_empty()));
}

#[test]
fn rule_23_names_come_with_enabling_and_qp_numbers_are_reused() {
    efa("p5").says("rule 23", || {
        let domain = DIRECT.domain(0);
        let first = domain.draft(0);
        let (early, old) = (first.name(), first.enabled().name());
        assert_eq!(early, [0; 32]);
        close(first.ep);
        let new = domain.draft(0).enabled().name();
        assert_eq!(old[..18], new[..18]);
        assert_ne!(old, new);
    });
}

#[test]
fn rule_23_addresses_have_no_reference_count() {
    efa("p5").run(|| {
        let (a, b) = DIRECT.pair();
        assert_eq!((a.insert(b.name()), a.try_insert([0; 32])), (0, None));
        assert_eq!([a.remove(0), a.remove(0)], [0, FI_EINVAL]);
    });
}

#[test]
fn rule_23_posting_to_a_removed_address_aborts() {
    sim("p5").aborts("rule 23: address 0 is not in the AV", || {
        let (a, _) = DIRECT.pair();
        a.remove(0);
        a.send(work(a.memory(8)));
    });
}

#[test]
fn rule_24_an_option_of_the_wrong_length_is_refused_and_a_late_one_seldom_is() {
    efa("p5").says("rule 24", || {
        let port = DIRECT.domain(0).draft(0);
        assert_eq!(port.set(WRITES_IN_ORDER, 1i32), FI_EINVAL);
        assert_eq!(port.set(WRITES_IN_ORDER, true), 0);
        assert_eq!(port.set(FI_OPT_MAX_MSG_SIZE as i32, 8929usize), FI_EINVAL);
        assert_eq!(port.set(12345, true), FI_ENOPROTOOPT);
        assert_eq!(port.enabled().set(WRITES_IN_ORDER, true), 0);
        assert_eq!(port.set(FI_OPT_EFA_RNR_RETRY, 3usize), FI_EINVAL);
    });
}

#[test]
fn an_older_libfabric_has_no_direct_fabric_and_fewer_options() {
    efa("p5").release("1.22").run(|| {
        assert_eq!(ANY.fabrics(), ["efa"]);
        let port = SOFTWARE.domain(0).draft(0);
        assert_eq!(port.set(FI_OPT_SHARED_MEMORY_PERMITTED as i32, false), 0);
        assert_eq!(port.set(FI_OPT_INJECT_MSG_SIZE as i32, 8usize), 0);
        assert_eq!(port.set(FI_OPT_INJECT_RMA_SIZE as i32, 8usize), FI_ENOPROTOOPT);
    });
}

#[test]
fn hidden_nics_are_not_listed() {
    efa("p5").with("NICS", "2-3,9").run(|| {
        let nics = Profile::named("p5").unwrap().nics();
        let names: BTreeSet<_> = DIRECT.find().iter().map(|entry| entry.domain().0).collect();
        assert_eq!(names, [2, 3, 9].map(|index| format!("{}-rdm", nics[index].ibdev)).into());
    });
    efa("p5").with("NICS", "none").run(|| assert!(ANY.find().is_empty()));
}

#[test]
fn the_direct_fabric_reports_its_features() {
    efa("p5").run(|| {
        type Query = extern "C" fn(*const std::ffi::c_char) -> bool;
        let (fabric, mut table) = (DIRECT.domain(0).fabric, null_mut());
        assert_eq!(fi!(fabric, fid.ops => ops_open(c"efa feature ops".as_ptr(), 0, &mut table, null_mut())), 0);
        let query = part(table.cast::<Query>());
        assert!(query(c"mixed_hmem_iov".as_ptr()) && !query(c"other".as_ptr()));
    });
}

#[test]
fn a_bad_variable_is_named() {
    efa("p5")
        .with("TX_DEPTH", "0")
        .aborts("EFA_SIM_TX_DEPTH is '0'; expected 1 to", || _ = ANY.find());
    efa("p5").with("FAULTS", "nic 1 dwon").aborts("the fault 'nic 1 dwon'", || _ = ANY.find());
    efa("p5").with("SEDE", 1).says("EFA_SIM_SEDE means nothing", || _ = ANY.find());
}
