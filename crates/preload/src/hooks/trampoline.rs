//! Hooks that see their caller and their arguments, and then jump on as if they had not been there.
//!
//! Plain functions would not do. `dlsym` acts on its own return address, `execl` takes any number of
//! arguments, and the answer to a question about CPUs depends on who asks.

use crate::os::libc::{ENOSYS, call_next};

/// The stack, as a trampoline leaves it.
#[cfg(target_arch = "x86_64")]
#[repr(C)]
pub struct Call {
    registers: [usize; 6],
    vector_count: usize,
    /// The address that the hooked function returns to.
    pub caller: usize,
}

#[cfg(target_arch = "aarch64")]
#[repr(C)]
pub struct Call {
    registers: [usize; 8],
    frame: usize,
    pub caller: usize,
}

impl Call {
    /// # Safety
    ///
    /// The call must have this argument, and no floating-point one before it.
    pub unsafe fn argument(&self, at: usize) -> usize {
        let on_stack = (core::ptr::from_ref(self) as usize + size_of::<Self>()) as *const usize;
        // SAFETY: the arguments that the registers have no room for follow on the stack.
        self.registers
            .get(at)
            .copied()
            .unwrap_or_else(|| unsafe { *on_stack.add(at - self.registers.len()) })
    }

    pub fn first<const N: usize>(&self) -> [usize; N] {
        core::array::from_fn(|at| self.registers[at])
    }

    /// Changes the arguments from this one on, for [`Self::make`].
    pub fn replace(&mut self, at: usize, values: [usize; 2]) {
        self.registers.iter_mut().skip(at).zip(values).for_each(|(old, new)| *old = new);
    }

    /// Has the call return this value. The result is where to jump.
    pub fn answer(&mut self, value: usize) -> Option<usize> {
        extern "C" fn echo(value: usize) -> usize {
            value
        }
        self.registers[0] = value;
        Some(echo as *const () as usize)
    }

    /// Makes the call from here, and returns its result. Only the low half counts if that is an `int`.
    ///
    /// # Safety
    ///
    /// `next` must be the hooked function, and take no more than six arguments, all integers or pointers.
    pub unsafe fn make(&self, next: usize) -> usize {
        type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;
        let [a, b, c, d, e, f] = self.first();
        // SAFETY: this is the call that the program made.
        unsafe { core::mem::transmute::<usize, Function>(next)(a, b, c, d, e, f) }
    }

    /// Makes the call of a function that counts CPUs, and has it return no more than `most`.
    pub fn answer_at_most(&mut self, counter: usize, most: u32) -> Option<usize> {
        // SAFETY: no such function has a second argument.
        let count = unsafe { self.make(counter) } as i32;
        self.answer(count.min(most as i32) as usize)
    }
}

/// Stands in for a function that this C library lacks.
pub extern "C" fn missing() -> isize {
    // SAFETY: the function gives the address of this thread's errno.
    unsafe {
        call_next!(__errno_location() -> *mut i32).into_iter().for_each(|errno| *errno = ENOSYS)
    };
    -1
}

/// The body of a naked function. `$enter` gets the [`Call`], and returns the address to jump to.
macro_rules! enter_and_jump {
    ($enter:path) => {
        #[cfg(target_arch = "x86_64")]
        core::arch::naked_asm!(
            ".cfi_startproc",
            "push rax; push r9; push r8; push rcx; push rdx; push rsi; push rdi",
            ".cfi_adjust_cfa_offset 56",
            "mov rdi, rsp; call {enter}; mov r11, rax",
            "pop rdi; pop rsi; pop rdx; pop rcx; pop r8; pop r9; pop rax",
            ".cfi_adjust_cfa_offset -56",
            "jmp r11",
            ".cfi_endproc",
            enter = sym $enter,
        );
        #[cfg(target_arch = "aarch64")]
        core::arch::naked_asm!(
            "stp x0, x1, [sp, #-80]!; stp x2, x3, [sp, #16]; stp x4, x5, [sp, #32]",
            "stp x6, x7, [sp, #48]; stp x29, x30, [sp, #64]",
            "mov x0, sp; bl {enter}; mov x16, x0",
            "ldp x29, x30, [sp, #64]; ldp x6, x7, [sp, #48]; ldp x4, x5, [sp, #32]",
            "ldp x2, x3, [sp, #16]; ldp x0, x1, [sp], #80",
            "br x16",
            enter = sym $enter,
        );
    };
}
pub(super) use enter_and_jump;

/// Exports `$name`. The `$hook` gets the [`Call`] and the address of the next definition, and
/// returns the address to jump to. With `= $next`, that is the definition of another function.
macro_rules! trampoline {
    ($name:ident, $hook:expr) => {
        trampoline!($name = $name, $hook);
    };
    ($name:ident = $next:ident, $hook:expr) => {
        const _: () = {
            use $crate::hooks::trampoline::{Call, enter_and_jump, missing};
            extern "C" fn enter(call: &mut Call) -> usize {
                static NEXT: $crate::os::libc::Next =
                    $crate::os::libc::Next::new(stringify!($next));
                let hook: fn(&mut Call, Option<usize>) -> Option<usize> = $hook;
                hook(call, NEXT.address_for(call.caller)).unwrap_or(missing as *const () as usize)
            }

            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            extern "C" fn $name() {
                enter_and_jump!(enter);
            }
        };
    };
}
pub(super) use trampoline;
