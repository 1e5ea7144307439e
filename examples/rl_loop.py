"""A few steps of policy gradients, which teach SmolLM2-135M to put numbers in its answers.

The engine samples a group of answers to each prompt. The trainer moves towards those that beat their group's mean
reward, as GRPO does, and hands the engine its new weights. Run it with `python examples/rl_loop.py`.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

from tailrace import LLM, RequestOutput, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Tell me a fact about the Moon.", "Tell me a fact about elephants."]


def reward(text: str) -> float:
    return min(sum(map(str.isdigit, text)), 4) / 4


def learn(policy: torch.nn.Module, group: RequestOutput) -> tuple[float, float]:
    """Adds one group's gradient. Returns its mean reward, and the mean gap between the two sides' logprobs."""
    rewards = torch.tensor([reward(output.text) for output in group.outputs])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    answers = [torch.tensor(output.token_ids) for output in group.outputs]
    padded = torch.nn.utils.rnn.pad_sequence(answers, batch_first=True)
    is_real = torch.arange(padded.shape[1]) < torch.tensor(list(map(len, answers)))[:, None]
    inputs = torch.cat([torch.tensor(group.prompt_token_ids).expand(len(padded), -1), padded[:, :-1]], dim=1)
    logits = policy(inputs, logits_to_keep=padded.shape[1]).logits
    logprobs = logits.log_softmax(-1).gather(2, padded[..., None])[..., 0] * is_real
    (-(advantages[:, None] * logprobs).sum() / is_real.sum()).backward()
    sampled = torch.tensor([output.cumulative_logprob for output in group.outputs])
    return rewards.mean().item(), ((logprobs.detach().sum(1) - sampled).abs().sum() / is_real.sum()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--samples", type=int, default=8, help="for each prompt")
    options = parser.parse_args()
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    # The engine holds weights as bfloat16. So that both sides run one policy, the trainer's is rounded likewise, and
    # steps that are too small for that add up in a copy.
    masters = {weight: weight.detach().clone() for weight in policy.parameters()}
    optimizer = torch.optim.Adam(masters.values(), lr=1e-4, fused=True)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    with LLM(MODEL) as llm:
        for step in range(options.steps):
            groups = llm.chat(
                chats, SamplingParams(n=options.samples, max_tokens=24, temperature=1, logprobs=0, seed=step)
            )
            mean_reward, gap = torch.tensor([learn(policy, group) for group in groups]).mean(0)
            print(f"weights {groups[0].weight_versions[0]}: reward {mean_reward:.2f}, gap in logprobs {gap:.3f}")
            for weight, master in masters.items():
                master.grad, weight.grad = weight.grad, None
            optimizer.step()
            for weight, master in masters.items():
                weight.data.copy_(master.bfloat16())
            llm.reload_weights(policy.state_dict())


if __name__ == "__main__":
    main()
