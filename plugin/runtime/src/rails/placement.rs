//! Copying into a buffer that a GPU may be polling.
//!
//! NCCL's LL protocol polls a flag in each aligned 8 bytes, and LL128 one in the last 8 of each 128,
//! whatever `test` says. `memcpy` stores in any order, so it could show a flag before its data.

const WORD: usize = 8;
const WORDS_PER_LINE: usize = 128 / WORD;

/// Copies `bytes` so that each word lands whole, and each line's last word after the rest of it.
/// All of them show before whatever is stored next, such as the flag or signal that announces them.
///
/// # Safety
/// `to` is valid for writes of that many bytes, and does not overlap them.
#[inline]
pub(super) unsafe fn place(bytes: &[u8], to: *mut u8) {
    // LL and LL128 use aligned buffers and whole words, so any other message needs no order.
    if !(to.addr() | bytes.len()).is_multiple_of(WORD) {
        // SAFETY: by the caller's promise.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        return order_stores();
    }
    let (words, to) = (bytes.as_chunks::<WORD>().0, to.cast::<u64>());
    // SAFETY: each word is aligned, and within what the caller has vouched for.
    let put =
        |index: usize, word| unsafe { to.add(index).write_volatile(u64::from_ne_bytes(word)) };
    let (lines, rest) = words.as_chunks::<WORDS_PER_LINE>();
    for (start, [data @ .., flag]) in (0..).step_by(WORDS_PER_LINE).zip(lines) {
        data.iter().enumerate().for_each(|(place, &word)| put(start + place, word));
        order_stores();
        put(start + data.len(), *flag);
    }
    let start = words.len() - rest.len();
    rest.iter().enumerate().for_each(|(place, &word)| put(start + place, word));
    order_stores();
}

/// A barrier that makes earlier stores visible before later ones, to a GPU too.
#[inline]
pub(crate) fn order_stores() {
    // Arm's usual fence holds only among the CPUs.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no register and no memory.
    unsafe {
        std::arch::asm!("dmb oshst", options(nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "aarch64"))]
    std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_the_bytes_at_any_alignment() {
        let source: Vec<u8> = (0..300u32).map(|n| (n % 251 + 1) as u8).collect();
        for (offset, len) in (0..16).flat_map(|offset| (0..=300).map(move |len| (offset, len))) {
            let mut target = vec![0u8; 400];
            // SAFETY: the range is inside the vector.
            unsafe { place(&source[..len], target.as_mut_ptr().add(offset)) };
            assert_eq!(target[offset..offset + len], source[..len]);
            assert!(target[..offset].iter().chain(&target[offset + len..]).all(|&byte| byte == 0));
        }
    }
}
