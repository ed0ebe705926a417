//! Expands Slurm's lists of nodes, such as `gpu_[08-11,20],login`, by the rules of its `hostlist.c`.

/// A longer list is refused. Slurm itself has at most this many nodes.
const MOST_NODES: usize = 1 << 16;

/// Each number is padded to the length of its range's lower bound.
fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u64, u64) = (low.parse().ok()?, high.parse().ok()?);
        (last.checked_sub(first)? < (MOST_NODES - all.len()) as u64).then_some(())?;
        all.extend((first..=last).map(|number| format!("{number:0width$}", width = low.len())));
    }
    Some(all)
}

/// `None` if it is no such list.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let (mut nodes, mut names, mut rest) = (Vec::new(), vec![String::new()], list);
    loop {
        let (text, after) = rest.split_at(rest.find([',', '[', ']']).unwrap_or(rest.len()));
        names.iter_mut().for_each(|name| name.push_str(text));
        if let Some(inside) = after.strip_prefix('[') {
            let (ranges, after) = inside.split_once(']')?;
            let numbers = numbers(ranges)?;
            (nodes.len() + names.len() * numbers.len() <= MOST_NODES).then_some(())?;
            let each =
                names.iter().flat_map(|name| numbers.iter().map(move |it| name.clone() + it));
            (names, rest) = (each.collect(), after);
            continue;
        }
        nodes.extend(names.into_iter().filter(|name| !name.is_empty()));
        if after.is_empty() {
            return Some(nodes);
        }
        (names, rest) = (vec![String::new()], after.strip_prefix(',')?);
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rand::{RngExt, SeedableRng};
    use rand_pcg::Pcg64;

    use super::*;

    #[test]
    fn each_range_has_the_width_of_its_lower_bound() {
        let expanded = |list| expand(list).map(|nodes| nodes.join(" "));
        assert_eq!(expanded("n[098-100,9-10],a_b").unwrap(), "n098 n099 n100 n9 n10 a_b");
        assert_eq!(expanded("r[1-2]n[7-8]-ib").unwrap(), "r1n7-ib r1n8-ib r2n7-ib r2n8-ib");
        assert_eq!(expanded("").unwrap(), "");
        for bad in ["n[3-1]", "n[1", "n1]", "n[]", "n[a]", "n[0-99999999999]", "[1-999][1-999]"] {
            assert_eq!(expanded(bad), None, "{bad}");
        }
    }

    fn random_list(random: &mut Pcg64) -> String {
        let mut list = Vec::new();
        for _ in 0..random.random_range(1..4) {
            let mut name = String::new();
            for part in 0..random.random_range(1..4) {
                name += ["n", "gpu_node", "r1-c", "A.b", "x0"][random.random_range(0..5)];
                let mut ranges = Vec::new();
                for _ in 0..random.random_range(usize::from(part > 0)..3) {
                    let low = [0, 7, 95, 998][random.random_range(0..4)];
                    let (high, width) =
                        (low + random.random_range(0..7), random.random_range(0..5));
                    ranges.push(match random.random_range(0..3) {
                        0 => format!("{low:0width$}"),
                        1 => format!("{low:0width$}-{high}"),
                        _ => format!("{low:0width$}-{high:0width$}"),
                    });
                }
                name.extend((!ranges.is_empty()).then(|| format!("[{}]", ranges.join(","))));
            }
            list.push(name);
        }
        list.join(",")
    }

    #[test]
    fn random_lists_have_the_nodes_that_scontrol_gives_also_as_it_shortens_them() {
        let config = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&config, "ClusterName=test\nSlurmctldHost=localhost\n").unwrap();
        let show = |what: &str, list: &str| {
            let mut scontrol = Command::new("scontrol");
            let shown = scontrol.args(["show", what, list]).env("SLURM_CONF", config.path());
            String::from_utf8(shown.output().ok()?.stdout).ok()
        };
        if show("hostnames", "n1").is_none() {
            return skips::skip("it needs slurm-client");
        }
        let sorted = |mut nodes: Vec<String>| {
            nodes.sort();
            nodes
        };
        let mut random = Pcg64::seed_from_u64(1);
        for _ in 0..150 {
            let list = random_list(&mut random);
            for list in [show("hostlist", &list).unwrap().trim().into(), list] {
                let theirs = show("hostnames", &list).unwrap().lines().map(String::from).collect();
                assert_eq!(expand(&list).map(sorted), Some(sorted(theirs)), "{list}");
            }
        }
    }
}
