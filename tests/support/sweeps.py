"""Runs a sweep's scheduler with a scoring function in place of training."""

from skinray import storage
from skinray.tuning.trial_scheduler import TrialScheduler
from skinray.tuning.trial_store import TrialRecord


def simulate_sweep(store, score_recipe, concurrency=1, max_started=None):
    """Return the ranking and the keys of the started trials, in order.

    `score_recipe` returns a trial's validation score, or None for a failure. After `max_started` trials have started,
    the simulation stops as if it had been killed.
    """
    scheduler = TrialScheduler(store)
    started_keys = []
    running_keys = []
    while len(started_keys) != max_started:
        if len(running_keys) < concurrency and (key := scheduler.start_next_trial()):
            started_keys.append(key)
            running_keys.append(key)
        elif running_keys:
            key = running_keys.pop(0)
            storage.write_bytes(storage.join(store.get_checkpoint_uri(*key), "weights"), b"")
            score = score_recipe(scheduler.build_recipe(key))
            trial = TrialRecord(
                config_index=key.config_index,
                seed=key.seed,
                status="failed" if score is None else "complete",
                validation_metrics={"balanced_accuracy": score},
            )
            store.write_trial(trial)
            scheduler.finish_trial(trial)
        else:
            break
    return scheduler.ranking, started_keys
