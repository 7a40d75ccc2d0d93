export CGO_ENABLED = 0

.PHONY: bin/deckhand
bin/deckhand:
	go build -o $@ ./cmd/deckhand
