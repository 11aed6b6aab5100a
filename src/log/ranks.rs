//! Lists of ranks in messages, such as "rank 3" or "ranks 1, 4-7 and 20 more".

/// The ranks must be in rising order.
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    const RUNS_NAMED: usize = 8;
    let runs = ranks.chunk_by(|low, high| low.checked_add(1) == Some(*high));
    name_runs(runs.map(|run| (run[0], run[run.len() - 1])), RUNS_NAMED)
}

/// From the first and last rank of each run. The ranks after `most` runs are only counted.
pub(crate) fn name_runs(mut runs: impl Iterator<Item = (usize, usize)>, most: usize) -> String {
    let name =
        |(first, last)| if first == last { format!("{first}") } else { format!("{first}-{last}") };
    let list = runs.by_ref().take(most).map(name).collect::<Vec<_>>().join(", ");
    match runs.map(|(first, last)| last - first + 1).sum::<usize>() {
        0 if !list.contains([',', '-']) => format!("rank {list}"),
        0 => format!("ranks {list}"),
        more => format!("ranks {list} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_named_by_runs_up_to_a_limit() {
        assert_eq!(name_ranks(&[3]), "rank 3");
        assert_eq!(name_ranks(&[1, 4, 5, 6, 7]), "ranks 1, 4-7");
        let odd: Vec<_> = (0..10).map(|half| 2 * half + 1).collect();
        assert_eq!(name_ranks(&odd), "ranks 1, 3, 5, 7, 9, 11, 13, 15 and 2 more");
    }
}
