"""Published models, unchanged, with their real weights. These tests download 600 MB."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import firesteel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compiles_cleanly")]


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_same_outputs(model, field, **inputs):
    expected = model(**inputs)[field]
    actual = firesteel.compile(model, strict=True)(**inputs)[field]
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def tokenized(name, *sentences):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(list(sentences), padding=len(sentences) > 1, return_tensors="pt")


def test_distilgpt2_generates_eagers_tokens():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompt = tokenized(name, "To light a fire without matches, you")
    expected = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    model.forward = firesteel.compile(model.forward, strict=True)
    assert model.generate(**prompt, max_new_tokens=20, do_sample=False).equal(expected)


def test_minilm_embeds_padded_sentences():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = tokenized(name, "Steel strikes flint.", "A spark lands in the dry tinder and glows.")
    assert_same_outputs(transformers.AutoModel.from_pretrained(name), "last_hidden_state", **inputs)


def test_whisper_scores_a_sound():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    tone = torch.arange(16000).mul(0.2).sin() + 0.1 * torch.randn(16000)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extractor(tone.numpy(), sampling_rate=16000, return_tensors="pt")
    start = torch.tensor([[50258, 50259, 50359, 50363]])  # transcribe English, without timestamps
    assert_same_outputs(model, "logits", **features, decoder_input_ids=start)


def test_t5_scores_translations():
    name = "google-t5/t5-small"
    model = transformers.T5ForConditionalGeneration.from_pretrained(name)
    task = "translate English to German:"
    inputs = tokenized(name, f"{task} The fire is warm.", f"{task} Good morning")
    labels = tokenized(name, "Das Feuer ist warm.", "Guten Morgen").input_ids
    assert_same_outputs(model, "logits", **inputs, labels=labels)


def test_timms_resnet18_classifies():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    assert_same_outputs(model, ..., x=torch.randn(2, 3, 224, 224))


def test_a_chat_gives_eagers_answers_and_later_turns_compile_nothing():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, eager = transformers.AutoTokenizer.from_pretrained(name), model.forward
    compiled, messages, graphs = firesteel.compile(model.forward, strict=True), [], []
    for question in ("What is flint?", "And steel?", "How do they make fire?", "Is that safe?"):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        answers = []
        for model.forward in (eager, compiled):
            tokens = model.generate(**prompt, max_new_tokens=8, do_sample=False)
            answers.append(tokenizer.decode(tokens[0, -8:]))
        assert answers[0] == answers[1]
        messages.append({"role": "assistant", "content": answers[0]})
        graphs.append(firesteel.report().to_dict()["graphs"])
    assert graphs[1] == graphs[-1]
