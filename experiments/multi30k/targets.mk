# MULTI30K is a folder with train/, valid/ and test/, each with a line-aligned file for each language.
MULTI30K ?= $(if $(DRIVETRAIN_TEST_DATA),$(DRIVETRAIN_TEST_DATA)/data/multi30k)
# CZECH=1 adds a fourth language, in a folder of its own. ARGS go to the command that trains, and RUN names its run.
# Each SEED has its own cold start, so give it its own RUNS.
WITH_CZECH := ,cs
LANGUAGES := en,de,fr$(if $(CZECH),$(WITH_CZECH))
CONFIGS := experiments/multi30k
RUNS := runs/multi30k$(if $(CZECH),-czech)
COLD := $(RUNS)/selfplay/cold
ROUNDS ?= 1
SEED ?= 0

TEXTS = --data.train $(RUNS)/data/monolingual --data.valid $(RUNS)/data/valid --train.seed $(SEED)
SELFPLAY = $(BIN)/drivetrain selfplay $(CONFIGS)/selfplay.toml $(TEXTS) --cold.data $(RUNS)/data/parallel
FROM_SHAPE = --model.source $(RUNS)/data/shape --run.dir $(RUNS)/selfplay
SCORE = $(BIN)/drivetrain evaluate --data "$(MULTI30K)/test" --languages $(LANGUAGES) --max-new-tokens 64
SCORE_SMALL = $(SCORE) --batch-size 256 --against $(COLD)
OWN_RUN = $(RUNS)/$(or $(RUN),$(@:multi30k-%=%))

.PHONY: multi30k $(addprefix multi30k-,control bridged variant search paper sft smollm given)

multi30k: | $(RUNS)/data
	$(SELFPLAY) $(FROM_SHAPE)
	$(SCORE_SMALL) $(RUNS)/selfplay

multi30k-control: | $(COLD)
	$(BIN)/drivetrain sft $(CONFIGS)/control.toml --model.source $(COLD) --run.dir $(OWN_RUN) \
		--data.train '["$(RUNS)/data/parallel.jsonl", "$(RUNS)/data/withheld.jsonl"]' --train.seed $(SEED) $(ARGS)
	$(SCORE_SMALL) $(OWN_RUN)

multi30k-bridged: | $(COLD)
	$(BIN)/python $(CONFIGS)/bridged.py $(RUNS) $(OWN_RUN) --rounds $(ROUNDS) --seed $(SEED)
	$(SCORE_SMALL) $(OWN_RUN)/round-$(ROUNDS)

multi30k-variant: | $(COLD)
	$(SELFPLAY) --model.source $(COLD) --model.init pretrained --cold.epochs 0 --run.dir $(OWN_RUN) $(ARGS)
	$(SCORE_SMALL) $(OWN_RUN)

multi30k-search: | $(COLD)
	$(SCORE_SMALL) $(COLD) --search

multi30k-paper: | $(COLD)
	$(BIN)/drivetrain selfplay $(CONFIGS)/paper.toml $(TEXTS) --model.source $(COLD) --run.dir $(OWN_RUN) $(ARGS)
	$(SCORE_SMALL) $(OWN_RUN)

multi30k-sft: | $(COLD)
	$(BIN)/drivetrain sft $(CONFIGS)/sft.toml --model.source $(COLD) --run.dir $(OWN_RUN) \
		--data.train $(RUNS)/data/parallel.jsonl $(ARGS)
	$(SCORE_SMALL) $(OWN_RUN)

multi30k-smollm: | $(RUNS)/data
	$(BIN)/drivetrain selfplay $(CONFIGS)/smollm.toml --data.train $(RUNS)/data/monolingual \
		--cold.data $(RUNS)/data/parallel --train.seed $(SEED) --run.dir $(OWN_RUN) $(ARGS)
	$(SCORE) $(OWN_RUN) --against $(OWN_RUN)/cold --max-rows 400

# `make multi30k` goes on from this.
$(COLD): | $(RUNS)/data
	$(SELFPLAY) $(FROM_SHAPE) --run.stop_at 1

$(RUNS)/data: | multi30k-given $(READY)
	$(BIN)/python $(CONFIGS)/prepare.py "$(MULTI30K)" $@ --languages $(LANGUAGES)

multi30k-given:
	@test -d "$(MULTI30K)/test" || { echo "Set MULTI30K to the folder with Multi30k's train/, valid/ and test/." >&2; exit 2; }
