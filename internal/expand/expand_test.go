package expand

import "testing"

func TestString(t *testing.T) {
	lookup := func(name string) (string, bool) {
		value, known := map[string]string{"A": "a", "EMPTY": "", "LOOP": "$(A)"}[name]
		return value, known
	}
	for input, want := range map[string]string{
		"$(A)$(A)-$(EMPTY).":  "aa-.",
		"$(LOOP)":             "$(A)",
		"$$(A) $$$(A) $$":     "$(A) $a $",
		"$A ${A} $() $(NONE)": "$A ${A} $() $(NONE)",
		"$(A $":               "$(A $",
		"$(x$$":               "$(x$",
		"é$(A)é$é":            "éaé$é",
	} {
		if got := String(input, lookup); got != want {
			t.Errorf("String(%q) = %q, want %q", input, got, want)
		}
	}
	if got := All(nil, lookup); got != nil {
		t.Errorf("All(nil) = %#v, want nil", got)
	}
}
