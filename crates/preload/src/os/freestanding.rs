//! What the compiler expects of a C library. Ours are hidden, so they replace nobody's, and we call
//! no sanitiser's before it is ready. The accesses are volatile so that no loop becomes a call to
//! the function that it is in.

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {
        // SAFETY: the instruction only raises SIGILL.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            core::arch::asm!("ud2");
            #[cfg(target_arch = "aarch64")]
            core::arch::asm!("udf #0");
        }
    }
}

unsafe extern "C" fn copy(to: *mut u8, from: *const u8, length: usize) -> *mut u8 {
    // SAFETY: the caller gives two ranges of this length.
    let one = |at| unsafe { to.add(at).write_volatile(from.add(at).read_volatile()) };
    if to.cast_const() < from {
        (0..length).for_each(one)
    } else {
        (0..length).rev().for_each(one)
    }
    to
}

unsafe extern "C" fn fill(to: *mut u8, byte: i32, length: usize) -> *mut u8 {
    let words = if to.cast::<u64>().is_aligned() { length / 8 } else { 0 };
    // SAFETY: the caller gives a range of this length.
    unsafe {
        (0..words).for_each(|at| {
            to.cast::<u64>().add(at).write_volatile(u64::from_ne_bytes([byte as u8; 8]))
        });
        (words * 8..length).for_each(|at| to.add(at).write_volatile(byte as u8));
    }
    to
}

unsafe extern "C" fn compare(a: *const u8, b: *const u8, length: usize) -> i32 {
    // SAFETY: the caller gives two ranges of this length.
    let at = |bytes: *const u8, at| i32::from(unsafe { bytes.add(at).read_volatile() });
    (0..length).map(|index| at(a, index) - at(b, index)).find(|order| *order != 0).unwrap_or(0)
}

unsafe extern "C" fn length(text: *const u8) -> usize {
    // SAFETY: the caller gives a text that ends in a zero.
    (0..).take_while(|at| unsafe { text.add(*at).read_volatile() } != 0).count()
}

macro_rules! hidden {
    ($($name:literal = $function:ident),*) => {$(
        core::arch::global_asm!(
            ".pushsection .text",
            ".balign 4",
            concat!(".globl ", $name, "\n.hidden ", $name, "\n", $name, ":"),
            #[cfg(target_arch = "x86_64")] "jmp {function}",
            #[cfg(target_arch = "aarch64")] "b {function}",
            ".popsection",
            function = sym $function,
        );
    )*};
}

hidden!("memcpy" = copy, "memmove" = copy, "memset" = fill, "memcmp" = compare, "bcmp" = compare);
// Nothing unwinds here, so the second is named but never called.
hidden!("strlen" = length, "rust_eh_personality" = length);
