//! The examples in `--help`. A test parses each.

const EXAMPLES: &str = "\
keelson status
keelson status -o json
keelson status --watch
keelson history node-1 --since 24h
keelson history --since 2026-03-01 -o csv > reboots.csv
keelson plan --surge-only
keelson plan node-1
keelson reboot node-1 --wait
keelson reboot -l pool=workers --booted-before 2026-03-01 --reason 'new kernel'
keelson reboot node-1 --ignore gate/alerts
keelson drain node-1 --wait
keelson drain node-1 --free-slot --reason 'new disk'
keelson release node-1
keelson pause workers
keelson resume workers
keelson apply shop -f manifests/ --wait
keelson apply shop -f rendered.yaml -n shop --create-namespace --rollback-on-failure
keelson diff shop -f manifests/
keelson diff -f bundle.yaml
keelson delete shop
keelson sets -A
keelson revisions shop
keelson rollback shop --to 3 --wait
keelson wait set/shop
keelson why set/shop
keelson wait deployment/web certificate/shop --timeout 5m
keelson why deployment/web -n shop
keelson why node/node-1
keelson check -f objects.yaml
keelson explain -f pod.yaml
keelson cleanup --dry-run
keelson doctor
keelson migrate kured > policy.yaml
keelson migrate flatcar -f update-operator.yaml update-agent.yaml
keelson migrate system-upgrade-controller > upgrades.yaml
keelson completions bash > ~/.local/share/bash-completion/completions/keelson
keelson operator reboot --listen :8080
keelson operator surge --timeout 5m
keelson agent --node node-1 --sentinel /run/reboot-required";

fn of(commands: &[&str]) -> String {
    let lines = EXAMPLES.lines().filter(|line| line.split(' ').nth(1).is_some_and(|name| commands.contains(&name)));
    lines.fold("Examples:".into(), |text, line| format!("{text}\n  {line}"))
}

pub fn added_to(command: clap::Command) -> clap::Command {
    let add = |command: clap::Command| {
        let examples = of(&[command.get_name()]);
        command.after_help(examples)
    };
    command.after_help(of(&["doctor", "status", "reboot", "migrate"])).mut_subcommands(add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_that_parses() {
        let command = <crate::cli::Cli as clap::CommandFactory>::command();
        assert!(command.get_subcommands().all(|command| of(&[command.get_name()]).contains("keelson")));
        for line in EXAMPLES.lines() {
            command.clone().try_get_matches_from(shlex::split(line.split('>').next().unwrap()).unwrap()).unwrap();
        }
    }
}
