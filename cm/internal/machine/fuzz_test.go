package machine_test

import (
	"maps"
	"regexp"
	"slices"
	"testing"
	"testing/fstest"

	"deckhand/cm/internal/machine"
	"deckhand/cm/internal/machine/machinetest"
)

func FuzzADamagedFileIsRefusedOrHarmless(f *testing.F) {
	whole := machinetest.Shape{Nodes: 2, Threads: 2, HugePages: 3}.Files()
	names, huge := slices.Sorted(maps.Keys(whole)), regexp.MustCompile(`-\+?\d{5}`)
	for i, name := range names {
		f.Add(uint(i), whole[name].Data)
		f.Add(uint(i), []byte("0-9999"))
	}
	f.Fuzz(func(t *testing.T, index uint, text []byte) {
		if huge.Match(text) {
			t.Skip("no kernel lists so many CPUs, and the range would fill the memory")
		}
		files := maps.Clone(whole)
		files[names[index%uint(len(names))]] = &fstest.MapFile{Data: text}
		if m, err := machine.Read(files); err == nil && (len(m.CPUs) == 0 || len(m.Nodes) == 0 || m.Memory <= 0) {
			t.Errorf("accepted %+v", m)
		}
	})
}
