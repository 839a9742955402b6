//! What can go wrong with a version of libfabric that Weft cannot prevent.

use crate::{Profile, Version};

/// A fault of the provider that only a newer libfabric mends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hazard {
    /// The version and the fabric, what they do, and what may follow.
    pub what: String,
    /// The first version of libfabric that does not have the fault.
    pub mended_in: Version,
    /// Whether the fault can strike without an error, in a job where nothing else fails or is
    /// closed.
    pub strikes_healthy_jobs: bool,
}

impl Hazard {
    /// The hazards of a provider in that `version` of libfabric. `has_cuda` says whether libfabric
    /// offers GPU memory.
    pub fn all(profile: &Profile, version: Version, has_cuda: bool) -> Vec<Self> {
        let known = [
            (
                profile.domains_call_cuda && has_cuda,
                "calls cudaMalloc and cudaFree when a communicator first connects, which waits for \
                 the GPU's kernels and can hang a job whose communicators overlap",
                Version(2, 0),
                true,
            ),
            (
                profile.domains_interfere,
                "shares a NIC's address handles among communicators, so closing one can fail the \
                 transfers of another",
                Version(2, 2),
                false,
            ),
            (
                profile.may_repeat_errors,
                "cannot go on after a large write on the efa fabric has failed (2.3.1 can), so the \
                 loss of one peer ends a communicator's traffic with all",
                Version(2, 4),
                false,
            ),
            (
                profile.efa && !profile.shares_domains && !profile.domains_interfere,
                "cannot safely share a domain of the efa fabric, so each communicator takes its own \
                 address handles, of which a NIC has few",
                Version(2, 5),
                false,
            ),
            (
                profile.close_awaits_sends,
                "closes an endpoint of the efa fabric only when its sends have ended, so an abort \
                 can wait for a peer that is stopped or cut off",
                Version(2, 5),
                false,
            ),
        ];
        let present = known.into_iter().filter(|&(is_present, ..)| is_present);
        let hazard = |(_, does, mended_in, strikes_healthy_jobs)| Self {
            what: format!("the EFA provider of libfabric {version} {does}"),
            mended_in,
            strikes_healthy_jobs,
        };
        present.map(hazard).collect()
    }

    /// What the user can do about the fault.
    pub fn remedy(&self) -> String {
        format!("use libfabric {} or later", self.mended_in)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Advertised;

    fn mended_in(provider: &str, fabric: &str, version: Version, has_cuda: bool) -> Vec<String> {
        let info = Advertised { provider, fabric, ..Advertised::default() };
        let hazards = Hazard::all(&Profile::new(&info, version), version, has_cuda);
        assert!(hazards.iter().all(|hazard| hazard.mended_in > version));
        hazards.iter().map(|hazard| hazard.mended_in.to_string()).collect()
    }

    #[test]
    fn each_version_has_the_hazards_that_later_ones_mend() {
        assert_eq!(mended_in("efa", "efa", Version(1, 17), true), ["2.0", "2.2", "2.4", "2.5"]);
        assert_eq!(mended_in("efa", "efa", Version(1, 22), true), ["2.0", "2.2", "2.4", "2.5"]);
        assert_eq!(mended_in("efa", "efa", Version(1, 22), false), ["2.2", "2.4", "2.5"]);
        assert_eq!(mended_in("efa", "efa-direct", Version(2, 1), true), ["2.2"]);
        assert_eq!(mended_in("efa", "efa", Version(2, 4), true), ["2.5", "2.5"]);
        assert_eq!(mended_in("efa", "efa", Version(2, 5), true), [""; 0]);
        assert_eq!(mended_in("efa", "efa-direct", Version(2, 2), true), [""; 0]);
        assert_eq!(mended_in("tcp", "127.0.0.1/32", Version(1, 18), true), [""; 0]);
    }
}
