//! An empty shared object, for programs that cannot load the library. The loader would complain of
//! a missing file, or of one for another kind of CPU.

/// The kind of CPU that an object is for.
#[derive(Clone, Copy)]
pub struct Machine {
    number: u16,
    bytes_in_word: usize,
}

pub const I386: Machine = Machine { number: 3, bytes_in_word: 4 };
pub const OURS: Machine =
    Machine { number: if cfg!(target_arch = "x86_64") { 62 } else { 183 }, bytes_in_word: 8 };

/// A header, three program headers, a dynamic section, and zeros that serve as its empty tables.
pub fn shared_object(machine: Machine) -> Vec<u8> {
    const SIZE: u64 = 512;
    const DYNAMIC: u64 = 256;
    const ZEROS: u64 = 384;
    const READ_WRITE: u64 = 6;
    let word = machine.bytes_in_word;
    let (header, program_header) = if word == 8 { (64, 56) } else { (52, 32) };
    let mut file = b"\x7fELF".to_vec();
    file.extend([word as u8 / 4, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    let put = |file: &mut Vec<u8>, fields: &[(u64, usize)]| {
        fields.iter().for_each(|(value, bytes)| file.extend(&value.to_le_bytes()[..*bytes]));
    };
    // Its type, machine, version and entry, where its headers are, its flags, and the headers' sizes.
    put(
        &mut file,
        &[(3, 2), (machine.number.into(), 2), (1, 4), (0, word), (header, word), (0, word)],
    );
    put(&mut file, &[(0, 4), (header, 2), (program_header, 2), (3, 2), (0, 6)]);
    // PT_LOAD, PT_DYNAMIC, and PT_GNU_STACK, without which the stack would be made executable.
    for (kind, at, size, alignment) in
        [(1, 0, SIZE, 65536), (2, DYNAMIC, ZEROS - DYNAMIC, 8), (0x6474_e551, 0, 0, 16)]
    {
        // The flags come second in a 64-bit file, and next to last in a 32-bit one.
        put(&mut file, &[(kind, 4), (READ_WRITE, word - 4)]);
        put(&mut file, &[at, at, at, size, size].map(|field| (field, word)));
        put(&mut file, &[(READ_WRITE, 8 - word), (alignment, word)]);
    }
    file.resize(DYNAMIC as usize, 0);
    // DT_STRTAB, DT_SYMTAB and DT_STRSZ.
    put(&mut file, &[5, ZEROS, 6, ZEROS, 10, 1].map(|field| (field, word)));
    file.resize(SIZE as usize, 0);
    file
}
