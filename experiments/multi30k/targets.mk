# MULTI30K is a folder with train/, valid/ and test/, each with a line-aligned file for English, German and French.
MULTI30K ?= $(if $(DRIVETRAIN_TEST_DATA),$(DRIVETRAIN_TEST_DATA)/data/multi30k)
CONFIGS := experiments/multi30k
RUNS := runs/multi30k
SCORE = $(BIN)/drivetrain evaluate --data "$(MULTI30K)/test" --languages en,de,fr --max-new-tokens 64
SCORE_SMALL = $(SCORE) --batch-size 256 --against $(RUNS)/selfplay/cold

.PHONY: multi30k multi30k-search multi30k-paper multi30k-sft multi30k-smollm multi30k-given

multi30k: $(RUNS)/selfplay/model
	$(SCORE_SMALL) $(RUNS)/selfplay

multi30k-search: $(RUNS)/selfplay/model
	$(SCORE_SMALL) $(RUNS)/selfplay/cold --search

multi30k-paper: $(RUNS)/selfplay/model
	$(BIN)/drivetrain selfplay $(CONFIGS)/paper.toml
	$(SCORE_SMALL) $(RUNS)/paper

multi30k-sft: $(RUNS)/selfplay/model
	$(BIN)/drivetrain sft $(CONFIGS)/sft.toml
	$(SCORE_SMALL) $(RUNS)/sft

multi30k-smollm: | $(RUNS)/data
	$(BIN)/drivetrain selfplay $(CONFIGS)/smollm.toml
	$(SCORE) $(RUNS)/smollm --against $(RUNS)/smollm/cold --max-rows 100

$(RUNS)/selfplay/model: | $(RUNS)/data
	$(BIN)/drivetrain selfplay $(CONFIGS)/selfplay.toml

$(RUNS)/data: | multi30k-given $(READY)
	$(BIN)/python $(CONFIGS)/prepare.py "$(MULTI30K)" $@

multi30k-given:
	@test -d "$(MULTI30K)/test" || { echo "Set MULTI30K to the folder with Multi30k's train/, valid/ and test/." >&2; exit 2; }
